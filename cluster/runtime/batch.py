"""The driver's handles on played groups. The episodes themselves stay in Ray's object store."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from counterturn.actors.rollout.episode import LOST
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.stats import RolloutStats


@dataclass(frozen=True)
class PlayedGroup:
    """One group after its rollout: what was asked for, where its episodes are, and their statistics."""

    request: GroupRequest
    payload: Any
    """A reference to the packed group, which stays in the object store."""
    stats: RolloutStats
    seconds: float = 0.0
    """How long its rollout took, with any retries."""
    lost_alone: bool = False
    """Whether an actor died while no other group was being played, which points to this group's task."""

    @property
    def lost(self) -> bool:
        """Whether an actor's death took any of its episodes or branches."""
        return LOST in self.stats.causes or LOST in self.stats.branch_causes


@dataclass(frozen=True)
class Batch:
    """The groups of one training step, or of one part of an evaluation."""

    groups: list[PlayedGroup]
    dropped: frozenset[int] = frozenset()
    """The ids of the groups that dynamic sampling replaced. They are recorded and not trained on."""
    resample_seconds: float = 0.0
    """How long the replacements of dropped groups took to play."""
    wait_seconds: float = 0.0
    """How long the learner was idle while it waited for this batch."""

    @property
    def seconds(self) -> float:
        """The time of its slowest group's rollout, and of any rounds of dynamic sampling."""
        return max(group.seconds for group in self.groups) + self.resample_seconds

    def extended(self, replacements: "Batch") -> "Batch":
        """Returns the batch with the groups of one more round of dynamic sampling, whose time adds to its own."""
        groups = self.groups + [replace(group, seconds=0) for group in replacements.groups]
        return replace(self, groups=groups, resample_seconds=self.resample_seconds + replacements.seconds)

    @cached_property
    def total(self) -> RolloutStats:
        """The statistics of all its groups together."""
        total = RolloutStats()
        for group in self.groups:
            total += group.stats.of_part(group.request.part)
        return total
