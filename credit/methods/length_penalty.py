"""Implements DAPO's soft overlong penalty (arXiv 2503.14476)."""

from dataclasses import dataclass

import numpy as np

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require


@dataclass(kw_only=True)
class LengthPenalty(Method):
    """Lowers the reward of an episode whose actions together come near `max_tokens`.

    R ← R − weight × clip((action tokens − max_tokens + buffer) / buffer, 0, 1)
    """

    max_tokens: int = 20480
    """From this many action tokens on, an episode gets the full penalty. It truncates no episode."""
    buffer: int = 4096
    """The penalty rises from 0 over this many tokens before `max_tokens`."""
    weight: float = 1.0
    """The full penalty takes this much off the reward."""

    def __post_init__(self) -> None:
        require(
            1 <= self.buffer <= self.max_tokens,
            f"credit.length_penalty.buffer is {self.buffer}, and must be between 1 and "
            f"credit.length_penalty.max_tokens, which is {self.max_tokens}.",
        )
        require(self.weight >= 0, "credit.length_penalty.weight must not be negative.")

    def reshape(self, group: Group, rewards: Floats) -> Floats:
        return rewards - self._penalties(group)

    def credit(self, scored: Scored) -> Credit:
        penalty = scored.on_turns(self._penalties(scored.group))
        return Credit(np.zeros_like(penalty), parts={"length_penalty": penalty})

    def explain(self) -> dict[str, Meaning]:
        return {
            "length_penalty": Meaning(
                "What was taken off the episode's reward for its length, before the base advantage was computed."
            ),
        }

    def _penalties(self, group: Group) -> Floats:
        lengths = np.array([sum(len(turn.action) for turn in episode.turns) for episode in group.episodes])
        return np.asarray(self.weight * np.clip((lengths - self.max_tokens + self.buffer) / self.buffer, 0, 1))
