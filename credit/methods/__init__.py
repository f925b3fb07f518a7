"""Holds the built-in credit methods, with one file or folder for each."""
