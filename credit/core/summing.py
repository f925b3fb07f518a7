"""Checks the credit that each method gives a group, and adds it up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from counterturn.credit.core.protocol import Credit
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import RunError


class CreditSum:
    """Holds the sum of the methods' credit for one group.

    A part or detail whose name is already taken gets its method's name as a prefix. A term is named `<method>.<term>`,
    or `<method>` if that method's advantage is one term.
    """

    def __init__(self, group: Group) -> None:
        self._advantage = np.zeros(sum(len(episode.turns) for episode in group.episodes))
        self._parts: dict[str, Floats] = {}
        self._details: dict[str, Sequence[Any]] = {}
        self._terms: dict[str, Floats] = {}

    def add(self, name: str, credit: Credit) -> None:
        """Adds what the method `name` returned, or raises `RunError` if that is no valid credit of this group."""
        self._check(name, credit)
        self._advantage += credit.advantage
        self._parts |= {f"{name}_{key}" if key in self._parts else key: part for key, part in credit.parts.items()}
        self._details |= {f"{name}_{key}" if key in self._details else key: row for key, row in credit.details.items()}
        self._terms |= {f"{name}.{key}": term for key, term in credit.terms.items()} or {name: credit.advantage}

    def credit(self) -> Credit:
        """Returns the sum."""
        return Credit(self._advantage, self._parts, details=self._details, terms=self._terms)

    def _check(self, name: str, credit: Credit) -> None:
        if not isinstance(credit, Credit):
            raise RunError(f"The method {name} must return a Credit from credit(), and returned {credit!r:.80}.")
        turns = len(self._advantage)
        shapes = [np.shape(values) for values in (credit.advantage, *credit.parts.values(), *credit.terms.values())]
        if {*shapes, *((len(values),) for values in credit.details.values())} != {(turns,)}:
            raise RunError(f"The method {name} must give one value for each of the {turns} turns.")
        if not np.isfinite(credit.advantage).all():
            raise RunError(f"The method {name} gave an advantage that is not finite.")
        if credit.terms and not np.allclose(np.sum([*credit.terms.values()], axis=0), credit.advantage, atol=1e-6):
            raise RunError(f"The terms of the method {name} do not sum to its advantage.")
