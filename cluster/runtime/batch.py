"""The driver's handles on played groups. The episodes themselves stay in Ray's object store."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from counterturn.actors.rollout.episode import LOST
from counterturn.actors.rollout.group import GroupRequest
from counterturn.actors.rollout.stats import RolloutStats


@dataclass(frozen=True)
class PlayedGroup:
    request: GroupRequest
    payload: Any
    """A reference to the packed group, which stays in the object store."""
    stats: RolloutStats

    @property
    def lost(self) -> bool:
        return LOST in self.stats.causes or LOST in self.stats.branch_causes


@dataclass(frozen=True)
class Batch:
    groups: list[PlayedGroup]
    """One for each order, in their order."""
    seconds: float
    dropped: frozenset[int] = frozenset()
    """The ids of groups that are recorded and not trained on."""

    @cached_property
    def total(self) -> RolloutStats:
        total = RolloutStats()
        for group in self.groups:
            total += group.stats.of_part(group.request.part)
        return total
