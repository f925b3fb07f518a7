"""Loads recipes from TOML and validates their keys."""
