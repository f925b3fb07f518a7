"""Reads users' data files, and reads and writes stored episodes."""
