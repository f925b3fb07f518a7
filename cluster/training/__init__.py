"""Drives a training run. `loop.py` is the place to start reading."""
