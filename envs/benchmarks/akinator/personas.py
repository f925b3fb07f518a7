"""Generates the table that is played when the recipe gives none."""

import itertools

from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.data.table import Table

TRAITS = {
    "hair": ("dark", "fair"),
    "job": ("baker", "pilot"),
    "city": ("Lima", "Oslo"),
    "pet": ("cat", "dog"),
    "drink": ("coffee", "tea"),
    "hat": ("blue", "red"),
    "sport": ("golf", "tennis"),
}


def personas() -> Table:
    """Returns a table with one row for each combination of the traits, in a fixed shuffled order."""
    return Table(tuple(TRAITS), sorted(itertools.product(*TRAITS.values()), key=lambda row: derive_seed(*row)))
