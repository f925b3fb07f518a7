"""The table that is played when the user gives none."""

import itertools

from counterturn.envs.seeds import derive_seed
from counterturn.envs.table import Table

TRAITS = {
    "hair": ("black", "brown", "red", "grey"),
    "job": ("baker", "nurse", "pilot", "farmer"),
    "city": ("Oslo", "Lima", "Cairo", "Tokyo"),
    "pet": ("cat", "dog", "fish", "bird"),
    "drink": ("tea", "coffee", "juice", "milk"),
}


def personas() -> Table:
    """Every combination of the traits once, in a fixed shuffled order."""
    return Table(tuple(TRAITS), sorted(itertools.product(*TRAITS.values()), key=lambda row: derive_seed(*row)))
