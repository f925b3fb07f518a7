"""Turns a group's credit into the JSON data that is stored with each turn."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from counterturn.credit.core.records import Credit
from counterturn.credit.core.trained import has_reward, is_scored, is_trained_branch
from counterturn.envs.core.episode import Group, Turn


def by_episode(group: Group, credit: Credit | None) -> list[list[dict[str, Any]]]:
    """Splits a group's credit into a list for each episode, with each turn's `advantage` and `parts`.

    A turn also has any `terms` and `details`. `group` is the recorded one. A failed episode gets an empty list, and a
    turn that is not trained gets an advantage of 0 and `trained: False`. Without `credit`, every advantage is 0.

    The credit of a trained branch is in the detail `trained_branches` of the turn that it plays again.
    """
    turns = _credit_of_turns(credit)
    found = [turns(episode.turns) if has_reward(episode) else [] for episode in group.episodes]
    for episode, credits in zip(group.episodes, found, strict=True):
        for number, branch in enumerate(episode.branches if credit and is_scored(episode) else ()):
            if branch.origin and is_trained_branch(branch):
                first = branch.origin["turn"]
                shared = [each["advantage"] for each in turns(episode.turns[:first])]
                stored = {"branch": number, "turns": turns(branch.turns), "shared": shared}
                credits[first].setdefault("details", {}).setdefault("trained_branches", []).append(stored)
    return found


def _credit_of_turns(credit: Credit | None) -> Callable[[Sequence[Turn]], list[dict[str, Any]]]:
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
