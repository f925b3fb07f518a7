"""Holds the driver: recipes, the training loop, metrics, the run folder and the command line."""

from counterturn.cluster.api.functions import evaluate, score, train

__all__ = ["evaluate", "score", "train"]
