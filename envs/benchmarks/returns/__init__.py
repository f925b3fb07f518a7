"""Implements a shop's returns desk, with a scripted customer and tools whose wrong use fails silently."""
