"""Defines the environment protocol, the episode record and the errors."""
