"""Implements GiGPO (arXiv 2505.10978)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.returns import returns_of, turn_rewards
from counterturn.credit.core.standardize import Floats, center, is_tied, standardize
from counterturn.envs.core.episode import Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.images import names_in


@dataclass(kw_only=True)
class GiGPO(Method):
    """Adds to the outcome advantage how a turn's return compares with those of the turns that saw the same state.

        paper:  A[t] = standardize(R) + ω × standardize(G[t] among the group's turns with the same state)
        td:     A[t] = ω × (r[t] + gamma × V[t + 1] − V[t]) / std(R)

    G is the return, discounted by `gamma`, and V is the mean G of the turns with the same state. The state is the
    previous turn's `info["state"]`, or else its observation.
    """

    gives_base: ClassVar[bool] = True

    form: Literal["paper", "td"] = "paper"
    """`td` gives a turn only the change in its state's mean return, with no outcome. It needs states that recur."""
    omega: float = 1.0
    """This is ω, the weight of the turn-level advantage beside the episode-level one."""
    gamma: float = 0.95
    """The return is discounted by this factor for each turn."""
    standardize: Literal["both", "neither", "outcome"] = "both"
    """These terms are standardised, and the others only centred. The authors' modes are `both` and `neither`."""

    def __post_init__(self) -> None:
        require(self.omega >= 0, "credit.gigpo.omega must not be negative.")
        require(0 <= self.gamma <= 1, "credit.gigpo.gamma must be between 0 and 1.")
        require(self.form == "paper" or self.standardize == "both", "credit.gigpo.standardize needs form=paper.")

    def credit(self, scored: Scored) -> Credit:
        episodes = scored.group.episodes
        rewards = list(map(turn_rewards, episodes, scored.rewards))
        returns = np.concatenate([returns_of(row, self.gamma) for row in rewards])
        states = [
            state
            for episode in episodes
            for state in (f"start {episode.prompt}", *map(_state_after, episode.turns[:-1]))
        ]
        peers: dict[str, list[int]] = defaultdict(list)
        for index, state in enumerate(states):
            peers[state].append(index)
        if self.form == "td":
            return self._differences(scored, rewards, returns, peers.values())

        compare_turns = standardize if self.standardize == "both" else center
        compare_episodes = center if self.standardize == "neither" else standardize
        turn = np.zeros(len(returns))
        for indices in peers.values():
            turn[indices] = self.omega * compare_turns(returns[indices])
        outcome = scored.on_turns(compare_episodes(scored.rewards))
        parts = {"outcome": outcome, "return": returns, "turn": turn}
        return Credit(outcome + turn, parts, terms={"outcome": outcome, "turn": turn})

    def explain(self) -> dict[str, Meaning]:
        return {
            "outcome": Meaning("The episode's reward, compared with those of the group."),
            "return": Meaning(f"The rewards from this turn on, discounted by {self.gamma:g} for each turn."),
            "turn": Meaning(
                "This turn's return, compared with those of the turns that saw the same state, times ω. It is 0 if no "
                "other turn saw that state."
            ),
            "state_value": Meaning("The mean return of the group's turns that saw the same state as this one."),
            "td": Meaning("This turn's reward plus the change in the state's value, in the rewards' std, times ω."),
        }

    def _differences(
        self, scored: Scored, rewards: Sequence[list[float]], returns: Floats, peers: Iterable[list[int]]
    ) -> Credit:
        """Returns the temporal differences of the states' mean returns, which are 0 if the rewards are tied."""
        before = np.zeros(len(returns))
        for indices in peers:
            before[indices] = returns[indices].mean()
        after = np.append(before[1:], 0)
        after[np.cumsum([len(row) for row in rewards]) - 1] = 0
        errors = np.concatenate(rewards) + self.gamma * after - before
        scale = 0 if is_tied(scored.rewards) else self.omega / (scored.rewards.std(ddof=1) + 1e-6)
        return Credit(scale * errors, {"return": returns, "state_value": before}, terms={"td": scale * errors})


def _state_after(turn: Turn) -> str:
    if turn.info.get("state") is not None:
        return f"state {turn.info['state']!r}"
    return f"observation {[message.get('content') for message in turn.observation]!r} {names_in(turn.observation)}"
