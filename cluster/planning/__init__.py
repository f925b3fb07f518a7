"""Checks a recipe against its data, model and hardware, and decides what runs where."""
