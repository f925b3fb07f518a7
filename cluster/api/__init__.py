"""Runs training, evaluation and scoring, for both the Python functions and the commands."""
