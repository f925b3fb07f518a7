"""The one rule by which methods combine."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from counterturn.credit.grpo import GRPO
from counterturn.credit.protocol import Credit, Method, Probe, Scored
from counterturn.credit.standardize import Floats
from counterturn.envs.episode import Episode, Group
from counterturn.envs.errors import RunError, require
from counterturn.envs.plugins import Plugin

METHODS = {"grpo": "counterturn.credit.grpo:GRPO", "infopo": "counterturn.credit.infopo:InfoPO"}

Questions = dict[str, list[Probe]]
"""Each method's probes of one group, by the method's name."""


def is_scored(episode: Episode) -> bool:
    return episode.end != "failed" and bool(episode.turns)


def without_failures(group: Group) -> Group:
    """The group as methods see it."""
    return replace(group, episodes=[episode for episode in group.episodes if is_scored(episode)])


class Combination:
    """Rewards are reshaped first. One method gives the base advantage, GRPO by default, and the others add to it."""

    def __init__(self, methods: Mapping[str, Method]) -> None:
        bases = [name for name, method in methods.items() if method.gives_base]
        require(len(bases) <= 1, f"credit.method: {' and '.join(bases)} each give the base advantage. Choose one.")
        self.methods = dict(methods) if bases else {"grpo": GRPO(), **methods}
        self.statistics: dict[str, Counter[str]] = {name: Counter() for name in self.methods}
        """What this process has gathered since the last `advance`."""

    @classmethod
    def build(cls, plugins: Mapping[str, Plugin]) -> "Combination":
        return cls({name: plugin.build(METHODS, Method) for name, plugin in plugins.items()})

    def probes(self, group: Group) -> Questions:
        return {name: method.probes(group) for name, method in self.methods.items()}

    def credit(
        self, group: Group, questions: Questions, actions: Sequence[Floats], answers: Sequence[Floats]
    ) -> Credit:
        """`answers` follow the probes of `questions` in order."""
        rewards = np.array([episode.reward for episode in group.episodes], dtype=np.float64)
        for method in self.methods.values():
            rewards = method.reshape(group, rewards)
        remaining = iter(answers)
        advantage = np.zeros(sum(len(episode.turns) for episode in group.episodes))
        parts: dict[str, Floats] = {}
        for name, method in self.methods.items():
            own = [(probe, next(remaining)) for probe in questions[name]]
            credit = method.credit(Scored(group=group, rewards=rewards, actions=actions if own else (), answers=own))
            if any(np.shape(values) != advantage.shape for values in (credit.advantage, *credit.parts.values())):
                raise RunError(f"The method {name} must give one value for each of the {len(advantage)} turns.")
            if not np.isfinite(credit.advantage).all():
                raise RunError(f"The method {name} gave an advantage that is not finite.")
            advantage += credit.advantage
            parts |= {f"{name}_{part}" if part in parts else part: values for part, values in credit.parts.items()}
            self.statistics[name].update(credit.statistics)
        return Credit(advantage, parts)

    def advance(self, step: int, ranks: Sequence[Mapping[str, Counter[str]]]) -> None:
        """Moves each method's state on, from the `statistics` of every rank."""
        for name, method in self.methods.items():
            total: Counter[str] = Counter()
            for rank in ranks:
                total.update(rank[name])
            method.advance(step, total)
        self.statistics = {name: Counter() for name in self.methods}


def by_episode(group: Group, credit: Credit) -> list[list[dict[str, Any]]]:
    """`{"advantage": ..., "parts": {...}}` for each turn of each episode. Failed episodes get an empty list."""
    turns = (
        {
            "advantage": float(advantage),
            "parts": {name: float(part[index]) for name, part in credit.parts.items() if not np.isnan(part[index])},
        }
        for index, advantage in enumerate(credit.advantage)
    )
    return [[next(turns) for _ in episode.turns] if is_scored(episode) else [] for episode in group.episodes]
