"""Builds the prefix tree and computes attention over it, so that shared tokens are computed once."""
