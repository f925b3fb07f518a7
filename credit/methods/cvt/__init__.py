"""CVT-RL (arXiv 2606.05263)."""
