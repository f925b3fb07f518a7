"""GiGPO (arXiv 2505.10978)."""

from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from counterturn.credit.core.protocol import Credit, Method, Scored
from counterturn.credit.core.returns import returns_of
from counterturn.credit.core.standardize import center, standardize
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.images import names_in


@dataclass(kw_only=True)
class GiGPO(Method):
    """Adds to the outcome's advantage how a turn's return compares with those of the turns that saw the same state."""

    gives_base: ClassVar[bool] = True

    omega: float = 1.0
    """ω, the weight of the turn's advantage beside the outcome's."""
    gamma: float = 0.95
    """The discount for each turn."""
    standardize: Literal["both", "neither", "outcome"] = "both"
    """Which terms are standardised and not only centred. The authors' modes are `both` and `neither`."""

    def __post_init__(self) -> None:
        require(self.omega >= 0, "credit.gigpo.omega must not be negative.")
        require(0 <= self.gamma <= 1, "credit.gigpo.gamma must be between 0 and 1.")

    def credit(self, scored: Scored) -> Credit:
        episodes = scored.group.episodes
        returns = np.array([value for own in map(self._returns, episodes, scored.rewards) for value in own])
        states = [state for own in episodes for state in (f"start {own.prompt}", *map(_state_after, own.turns[:-1]))]
        peers: dict[str, list[int]] = defaultdict(list)
        for index, state in enumerate(states):
            peers[state].append(index)

        compare_turns = standardize if self.standardize == "both" else center
        compare_episodes = center if self.standardize == "neither" else standardize
        turn = np.zeros(len(returns))
        for indices in peers.values():
            turn[indices] = self.omega * compare_turns(returns[indices])
        outcome = scored.on_turns(compare_episodes(scored.rewards))
        return Credit(outcome + turn, parts={"outcome": outcome, "return": returns, "turn": turn})

    def _returns(self, episode: Episode, reward: float) -> list[float]:
        """The last turn also earns what `reward` has beyond the turns' own: a reshaping, or a transcript's reward."""
        rewards = [turn.reward for turn in episode.turns]
        rewards[-1] += reward - np.cumsum(rewards)[-1]  # Added in the rollout's order, so that no rounding is left.
        return returns_of(rewards, self.gamma)


def _state_after(turn: Turn) -> str:
    if turn.info.get("state") is not None:
        return f"state {turn.info['state']!r}"
    return f"observation {[message.get('content') for message in turn.observation]!r} {names_in(turn.observation)}"
