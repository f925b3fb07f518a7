"""A user's own agent as an environment."""
