"""The driver's handles on played groups. The episodes themselves stay in Ray's object store."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from counterturn.actors.rollout.episode import LOST
from counterturn.actors.rollout.group import Order
from counterturn.actors.rollout.stats import Tally


@dataclass(frozen=True)
class Played:
    order: Order
    payload: Any
    """A reference to the packed group, which stays in the object store."""
    tally: Tally

    @property
    def lost(self) -> bool:
        return LOST in self.tally.causes or LOST in self.tally.branch_causes


@dataclass(frozen=True)
class Batch:
    groups: list[Played]
    """One for each order, in their order."""
    seconds: float
    dropped: frozenset[int] = frozenset()
    """The ids of groups that are recorded and not trained on."""

    @cached_property
    def total(self) -> Tally:
        total = Tally()
        for group in self.groups:
            total += group.tally.of_part(group.order.part)
        return total
