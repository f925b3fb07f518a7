"""Copies a run to S3-compatible storage, and brings it back onto an empty disk."""
