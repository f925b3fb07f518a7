"""Computes the policy loss of each token."""
