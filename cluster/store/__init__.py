"""Reads and writes a run's folder: its recipe, metrics, episodes and checkpoints."""
