"""Defines the belief head, an auxiliary task in which the policy predicts its progress before each action."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.records import Head
from counterturn.credit.rewards.verifier import kind_of
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import require

PROGRESS = {"think": 1, "search": 2, "read": 3, "verify": 4}
"""The label of progress is the furthest of these kinds that an earlier action reached, and 0 before any."""
COUNTS = ("needed", "verified")
UNKNOWN = -1


@dataclass(frozen=True, kw_only=True)
class Belief:
    """Holds the belief head's options, and makes its labels.

    The head has three slots: the task's progress, the evidence still needed, and the subgoals verified.
    """

    weight: float = 0.1
    """The head's loss is added to the policy loss with this weight. At 0 there is no head."""
    lr: float = 1e-3
    """The head trains at this learning rate."""
    most: int = 3
    """Counts above this share its class."""

    def __post_init__(self) -> None:
        require(self.weight >= 0, "belief.weight must not be negative.")
        require(self.lr > 0, "belief.lr must be above 0.")
        require(1 <= self.most <= 1000, "belief.most must be between 1 and 1,000.")

    def head(self) -> Head | None:
        """Returns the head to train, or None if its weight is 0."""
        classes = (len(PROGRESS) + 1, *[self.most + 1] * len(COUNTS))
        return Head(classes=classes, weight=self.weight, lr=self.lr) if self.weight else None

    def labels(self, group: Group) -> NDArray[np.int64]:
        """Returns each slot's class before each action, [turns, slots], with -1 where it is not known."""
        rows = [self._before(episode, t) for episode in group.episodes for t in range(len(episode.turns))]
        return np.array(rows, dtype=np.int64).reshape(-1, 1 + len(COUNTS))

    def _before(self, episode: Episode, t: int) -> list[int]:
        turn = episode.turns[t]
        if turn.hidden:  # A window has taken away turns that the labels count.
            return [UNKNOWN] * (1 + len(COUNTS))
        progress = max((PROGRESS.get(kind_of(earlier), 0) for earlier in episode.turns[:t]), default=0)
        counts = [min(turn.info.get(key, UNKNOWN), self.most) for key in COUNTS]
        return [progress if "kind" in turn.info else UNKNOWN, *counts]
