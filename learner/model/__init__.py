"""Loads a Hugging Face model and runs it over a prefix tree."""
