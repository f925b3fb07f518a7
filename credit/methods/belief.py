"""Rewards a turn for raising the policy's belief in the true answer (arXiv 2602.12342)."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Meaning, Probe, Scored
from counterturn.credit.core.standardize import Floats, center, mean_and_std, moments, standardize
from counterturn.envs.core.episode import Group, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.speech import spoken

WEIGHTS = {"added": 0.5, "paper": 0.1}
ROUNDING = 1e-4
"""Rises are differences of float32 log-probabilities. Standardising a smaller spread would make credit of noise."""
NEVER_BEGUN = (
    "This policy never begins a reply as the gold answer begins, so belief would credit noise. Set "
    "credit.belief.given to the words that begin every answer, credit.belief.question to a text that asks for the "
    "answer alone, or credit.belief.notes to the number of lines that the policy writes before an answer. "
    "credit.belief.min_probability=0 trains anyway."
)
NO_RISE = "No action followed this turn, or the episode has no gold answer."


@dataclass(kw_only=True)
class Belief(Method):
    """Rewards a turn for how much likelier its observation made the policy to give the gold answer.

        rise[t] = log π(gold answer | after turn t) − log π(gold answer | before turn t)
        added:  A[t] = weight × (rise[t] − the group's mean rise at turn t) / the batch's std of rises
        paper:  A[t] = standardize(R + weight × max(rise[t], 0), among the group's turns t)

    The first form is added to the base advantage, and the second replaces it. The last turn has no rise.
    """

    form: Literal["added", "paper"] = "added"
    """`added` adds the centred rise to the base advantage. `paper` puts the positive rise into the turn's reward."""
    weight: float | None = None
    """This weighs the rise. The default is 0.5, or under `paper` 0.1, which is in the reward's units."""
    question: str = ""
    """This text follows the observation in each probe, as the user's, to ask for the answer now. Empty adds none."""
    notes: int = 0
    """Without a `question`, the answer is scored after so many lines of the policy's next reply, but not its last."""
    given: str = ""
    """Where the gold answer begins with this text, such as `Answer:`, only the rest of it is scored."""
    min_probability: float = 1e-4
    """A run is refused unless, in some probe of its first step, the answer's first token is at least this likely."""

    def __post_init__(self) -> None:
        self._weight = WEIGHTS[self.form] if self.weight is None else self.weight
        require(self._weight >= 0, "credit.belief.weight must not be negative.")
        require(self.notes >= 0, "credit.belief.notes must not be negative.")
        require(0 <= self.min_probability < 1, "credit.belief.min_probability must be at least 0, and below 1.")

    @property
    def gives_base(self) -> bool:  # type: ignore[override]
        """Returns whether this advantage has the outcome in it."""
        return self.form == "paper"

    def requires(self) -> Collection[Requirement]:
        return ["gold_answer"] if self.form == "paper" else ["gold_answer", "scored_batch"]

    def probes(self, group: Group) -> list[Probe]:
        # The last observation is not asked about, since it may well give the answer away.
        return [
            Probe(
                episode=e,
                turn=t,
                hint=self.question,
                prefix=self._notes(episode.turns[t + 1]) + episode.gold_answer.removesuffix(rest),
                text=rest,
                as_reply=True,
            )
            for e, episode in enumerate(group.episodes)
            if len(episode.turns) > 1 and (rest := episode.gold_answer.removeprefix(self.given) or episode.gold_answer)
            for t in range(-1, len(episode.turns) - 1)
        ]

    def scored_statistics(self, scored: Scored) -> Mapping[str, float]:
        before, after = _log_beliefs(scored)
        return moments((after - before)[~np.isnan(after)])

    def credit(self, scored: Scored) -> Credit:
        before, after = _log_beliefs(scored)
        rise = after - before
        numbers = np.concatenate([np.arange(len(episode.turns)) for episode in scored.group.episodes])
        peers = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]

        advantage = np.zeros(len(rise))
        if self.form == "paper":
            outcomes = scored.on_turns(scored.rewards)
            for turns in peers:
                earned = np.fmax(rise[turns], 0)
                advantage[turns] = standardize(outcomes[turns] + self._weight * earned * (np.ptp(earned) > ROUNDING))
        elif (std := mean_and_std(scored.totals)[1]) > ROUNDING:
            for turns in peers:
                risen = turns[~np.isnan(rise[turns])]
                advantage[risen] = self._weight * center(rise[risen]) / (std + 1e-6)
        parts = {"belief": np.exp(before), "belief_after": np.exp(after), "log_belief_rise": rise}
        begun = sum(math.exp(logprobs[0]) >= self.min_probability for _, logprobs in scored.answers)
        given = sum(probe.prefix.endswith(self.given) for probe, _ in scored.answers)
        return Credit(advantage, parts, statistics={"probes": len(scored.answers), "begun": begun, "given": given})

    def advance(self, step: int, statistics: Mapping[str, float]) -> None:
        if step == 1 and statistics.get("probes"):
            require(statistics.get("given"), f"No gold answer begins with credit.belief.given={self.given!r}.")
            # The rises of an answer that the policy would never begin are noise, which standardising would make credit.
            require(statistics.get("begun"), NEVER_BEGUN)

    def explain(self) -> Mapping[str, Meaning]:
        return {
            "belief": Meaning(
                "The probability that the policy would give the gold answer as its reply, before this turn.",
                "The episode has only one turn, or no gold answer.",
            ),
            "belief_after": Meaning("The same probability after this turn's observation.", NO_RISE),
            "log_belief_rise": Meaning("How much this turn raised the logarithm of that probability.", NO_RISE),
        }

    def _notes(self, turn: Turn) -> str:
        lines = spoken(turn.message.get("content")).strip().splitlines(keepends=True)
        return "" if self.question else "".join(lines[:-1][: self.notes])


def _log_beliefs(scored: Scored) -> tuple[Floats, Floats]:
    """Returns the gold answer's log-probability before and after each turn, as [turns], with NaN where none is."""
    before, after = np.full((2, len(scored.turns)), np.nan)
    for probe, logprobs in scored.answers:
        following = scored.index(probe.episode, probe.turn + 1)
        before[following] = logprobs.sum()
        if probe.turn >= 0:
            after[following - 1] = logprobs.sum()
    return before, after
