"""Turns a group's credit into the JSON data that is stored with each turn."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from counterturn.credit.core.protocol import Credit
from counterturn.envs.core.episode import Turn


def credit_of_turns(credit: Credit | None) -> Callable[[Sequence[Turn]], list[dict[str, Any]]]:
    """Returns a function that gives turns their stored credit. Each trained turn takes the next place in `credit`."""
    indices = itertools.count()

    def of_turn(turn: Turn) -> dict[str, Any]:
        if not (turn.trained and credit):
            return {"advantage": 0.0, "parts": {}} | ({} if turn.trained else {"trained": False})
        index = next(indices)
        parts = {name: float(part[index]) for name, part in credit.parts.items() if not np.isnan(part[index])}
        details = {name: values[index] for name, values in credit.details.items() if values[index] is not None}
        terms = {name: float(term[index]) for name, term in credit.terms.items()}
        found = {"advantage": float(credit.advantage[index]), "parts": parts}
        return found | {key: value for key, value in (("details", details), ("terms", terms)) if value}

    return lambda turns: list(map(of_turn, turns))
