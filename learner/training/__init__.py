"""Turns groups of episodes into a weight update. `step.py` is the place to start reading."""
