"""A conversation between the policy, a simulated customer and a user's own Python functions."""

from counterturn.envs.support.desk import Support

__all__ = ["Support"]
