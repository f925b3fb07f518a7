"""Dispatches groups to the rollout workers, and decides what to do when they fail."""
