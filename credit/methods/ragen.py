"""Implements the filter of RAGEN's StarPO-S (arXiv 2504.20073)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import is_tied
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require


@dataclass(kw_only=True)
class RAGEN(Method):
    """Trains only on the groups of a batch whose rewards vary most, and changes no advantage of theirs.

    kept = the ⌊keep × groups⌋ groups with the largest std(R), and at least one
    """

    keep: float = 0.25
    """This share of each batch's groups is trained on. Among groups that vary equally, the earlier ones are kept."""

    def __post_init__(self) -> None:
        require(0 < self.keep <= 1, "credit.ragen.keep must be above 0 and at most 1.")
        self._kept: set[int] = set()

    def batch_statistics(self, group: Group) -> Mapping[str, float]:
        rewards = [episode.reward for episode in group.episodes]
        return {str(group.id): 0.0 if is_tied(rewards) else float(np.std(rewards, ddof=1))}

    def on_batch(self, statistics: Mapping[str, float]) -> None:
        # Rounded, so that the order in which equal rewards were summed decides nothing.
        ranked = sorted((-float(f"{std:.9e}"), int(identity)) for identity, std in statistics.items())
        count = max(1, math.floor(Fraction(str(self.keep)) * len(ranked)))
        self._kept = {identity for _, identity in ranked[:count]}

    def keeps(self, group: Group) -> bool:
        return group.id in self._kept

    def credit(self, scored: Scored) -> Credit:
        return Credit(np.zeros(len(scored.turns)), {"reward_std": np.full(len(scored.turns), scored.reward_std)})

    def explain(self) -> Mapping[str, Meaning]:
        return {
            "kept": Meaning("It is 1 if the group's rewards varied enough for it to be trained on, and otherwise 0."),
            "reward_std": Meaning("The standard deviation of the group's rewards.", "The group was not kept."),
        }
