"""Recipes, the training loop, metrics, the run folder and the command line."""

__all__: list[str] = []
