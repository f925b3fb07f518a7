"""Converts between chat messages and token ids through the model's chat template."""
