"""Plays and scores episodes without training on them."""
