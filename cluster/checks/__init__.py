"""Validates a recipe and its environments without training, for `counterturn check`."""
