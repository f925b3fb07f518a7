"""Reads, converts and gathers a model's weights piece by piece, so that no process holds them all."""
