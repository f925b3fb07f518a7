"""Defines the learner's sections of a recipe. Nothing here imports torch, so that a recipe is read quickly."""
