"""Runs the learner's ranks as actors."""
