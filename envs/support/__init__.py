"""Trains a support agent in conversations with a simulated customer, with a user's Python functions as its tools."""

from counterturn.envs.support.desk import Support

__all__ = ["Support"]
