"""Checks the credit that each method gives a group, and adds it up."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterturn.credit.core.records import Credit
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import RunError


def on_tokens(credit: Credit, lengths: Sequence[int]) -> Floats:
    """Returns the whole advantage [tokens] of each action token, given the number of tokens in each turn's action."""
    repeated = np.repeat(credit.advantage, lengths)
    return repeated if credit.token_advantage is None else repeated + credit.token_advantage


def turn_means(per_token: Floats, lengths: Sequence[int]) -> Floats:
    """Returns the mean over each turn's action, [tokens] -> [turns]."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return np.asarray(np.bincount(owners, per_token, len(lengths)) / np.maximum(lengths, 1))


class CreditSum:
    """Holds the sum of the methods' credit for one group.

    A part or detail whose name is already taken gets its method's name as a prefix. A term is named `<method>.<term>`,
    or `<method>` if that method's advantage is one term.

    A turn's advantage takes in the mean of its tokens' advantages, so that it is right for a reader of turns alone.
    `kept` is None unless a method filters groups, and then becomes a part.
    """

    def __init__(self, group: Group, kept: bool | None = None) -> None:
        self._lengths = [len(turn.action) for episode in group.episodes for turn in episode.turns]
        self._advantage = np.zeros(len(self._lengths))
        self._parts: dict[str, Floats] = {} if kept is None else {"kept": np.full(len(self._lengths), float(kept))}
        self._details: dict[str, Sequence[Any]] = {}
        self._terms: dict[str, Floats] = {}
        self._tokens: Floats | None = None
        """What each token has beyond its turn's advantage."""
        self._value_targets: Floats | None = None

    def add(self, name: str, credit: Credit, has_value_head: bool = False) -> None:
        """Adds what the method `name` returned, or raises `RunError` if that is no valid credit of this group."""
        self._check(name, credit, has_value_head)
        terms = {f"{name}.{key}": term for key, term in credit.terms.items()}
        advantage = np.asarray(credit.advantage, dtype=np.float64)
        if credit.token_advantage is not None:
            means = turn_means(credit.token_advantage, self._lengths)
            beyond = credit.token_advantage - np.repeat(means, self._lengths)
            self._tokens = beyond if self._tokens is None else self._tokens + beyond
            advantage = advantage + means
            terms |= {f"{name}.tokens": means + terms.get(f"{name}.tokens", 0)} if terms else {}
        self._advantage += advantage
        self._terms |= terms or {name: advantage}
        self._parts |= {f"{name}_{key}" if key in self._parts else key: part for key, part in credit.parts.items()}
        self._details |= {f"{name}_{key}" if key in self._details else key: row for key, row in credit.details.items()}
        if has_value_head:
            self._value_targets = credit.value_targets

    def credit(self) -> Credit:
        """Returns the sum. Where tokens have advantages of their own, its detail `token_advantages` holds them all."""
        credit = Credit(
            self._advantage,
            self._parts,
            details=self._details,
            terms=self._terms,
            token_advantage=self._tokens,
            value_targets=self._value_targets,
        )
        if self._tokens is None:
            return credit
        by_turn = np.split(on_tokens(credit, self._lengths).round(4), np.cumsum(self._lengths)[:-1])
        return replace(credit, details=self._details | {"token_advantages": [row.tolist() for row in by_turn]})

    def _check(self, name: str, credit: Credit, has_value_head: bool) -> None:
        if not isinstance(credit, Credit):
            raise RunError(f"The method {name} must return a Credit from credit(), and returned {credit!r:.80}.")
        if (credit.value_targets is not None) != has_value_head:
            raise RunError(f"The method {name} must give value_targets if it has a ValueHead, and only then.")
        turns, tokens = len(self._lengths), sum(self._lengths)
        targets = [] if credit.value_targets is None else [credit.value_targets]
        shapes = map(np.shape, [credit.advantage, *credit.parts.values(), *credit.terms.values(), *targets])
        if {*shapes, *((len(values),) for values in credit.details.values())} != {(turns,)}:
            raise RunError(f"The method {name} must give one value for each of the {turns} turns.")
        if credit.token_advantage is not None and np.shape(credit.token_advantage) != (tokens,):
            raise RunError(f"The method {name} must give one token_advantage for each of the {tokens} action tokens.")
        if not (np.isfinite(credit.advantage).all() and np.isfinite(on_tokens(credit, self._lengths)).all()):
            raise RunError(f"The method {name} gave an advantage that is not finite.")
        if np.isinf(targets).any():
            raise RunError(f"The method {name} gave a value target that is infinite.")
        if credit.terms and not np.allclose(np.sum([*credit.terms.values()], axis=0), credit.advantage, atol=1e-6):
            raise RunError(f"The terms of the method {name} do not sum to its advantage.")
