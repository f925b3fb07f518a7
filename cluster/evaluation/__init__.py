"""Rolls out and scores episodes without training on them."""
