"""Implements IGPO (arXiv 2510.14967)."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Meaning, Probe, Scored
from counterturn.credit.core.returns import returns_of
from counterturn.credit.core.standardize import center, standardize
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require


@dataclass(kw_only=True)
class IGPO(Method):
    """Rewards a turn for raising the policy's belief in the gold answer, and the last turn for the outcome.

    b[t] = exp(the mean log-probability of the gold answer's tokens, before turn t)
    r[t] = b[t + 1] − b[t], or R on the last turn, each standardised as `form` says
    A[t] = r[t] + discount × A[t + 1]
    """

    gives_base: ClassVar[bool] = True

    discount: float = 1.0
    """The standardised rewards are summed with this discount for each turn."""
    form: Literal["by_turn", "separate", "joint"] = "by_turn"
    """Compares a rise in belief with those at the same turn number, with all rises, or with all rises and outcomes."""

    def __post_init__(self) -> None:
        require(0 <= self.discount <= 1, "credit.igpo.discount must be between 0 and 1.")

    def requires(self) -> Collection[Requirement]:
        return ["gold_answer"]

    def probes(self, group: Group) -> list[Probe]:
        return [
            Probe(episode=e, turn=t, text=episode.gold_answer, as_reply=True)
            for e, episode in enumerate(group.episodes)
            if episode.gold_answer and len(episode.turns) > 1
            for t in range(-1, len(episode.turns) - 1)
        ]

    def credit(self, scored: Scored) -> Credit:
        belief = np.full(len(scored.turns), np.nan)  # Before each turn.
        for probe, logprobs in scored.answers:
            belief[scored.index(probe.episode, probe.turn + 1)] = np.exp(np.mean(logprobs))
        last = np.cumsum([len(episode.turns) for episode in scored.group.episodes]) - 1
        rise = np.diff(belief, append=np.nan)
        rise[last] = np.nan

        rewards = np.nan_to_num(rise)
        has_rise = ~np.isnan(rise)
        if self.form == "by_turn":
            # Early turns tend to teach the most. Compared with those, every later turn would be a reason to stop.
            numbers = np.concatenate([np.arange(len(episode.turns)) for episode in scored.group.episodes])
            for number in np.unique(numbers[has_rise]):
                peers = has_rise & (numbers == number)
                rewards[peers] = center(rewards[peers])
        if self.form == "joint":
            rewards[last] = scored.rewards
            rewards = standardize(rewards)
        else:
            rewards[has_rise] = standardize(rewards[has_rise])
            rewards[last] = standardize(scored.rewards)
        advantage = np.concatenate([returns_of(part, self.discount) for part in np.split(rewards, last[:-1] + 1)])
        terms = {"this_turn": rewards, "later_turns": advantage - rewards}
        return Credit(advantage, parts={"belief": belief, "belief_rise": rise}, terms=terms)

    def explain(self) -> dict[str, Meaning]:
        return {
            "belief": Meaning(
                "The policy's probability of the gold answer before this turn, as a geometric mean over its tokens.",
                absent="It is measured only in an episode that has a gold answer and more than one turn.",
            ),
            "belief_rise": Meaning(
                "The belief after this turn less the belief before it.",
                absent="It needs a belief before this turn and before a next one, so the last turn has none.",
            ),
            "this_turn": Meaning("This turn's rise in belief, or on the last turn the episode's reward, standardised."),
            "later_turns": Meaning("The same for each later turn, discounted and summed."),
        }
