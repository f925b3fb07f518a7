"""Holds the built-in environments, with one folder for each."""
