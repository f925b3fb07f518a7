"""Defines the type of a method's key that names a model."""

from typing import NewType

ModelName = NewType("ModelName", str)
"""A folder, relative to its recipe, or else a name on the Hugging Face Hub."""
