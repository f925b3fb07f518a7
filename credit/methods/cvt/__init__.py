"""Implements CVT-RL (arXiv 2606.05263). Start at `method.py`, which adds up the parts."""
