"""Implements ICA (arXiv 2602.10863)."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import is_tied, standardize
from counterturn.envs.core.episode import Episode
from counterturn.envs.core.errors import require

Unit = tuple[str, str]
"""A unit of evidence: the tool that obtained it, and its id."""


def introduced(episode: Episode) -> list[list[Unit]]:
    """Returns, for each turn, the units that no earlier turn had obtained."""
    seen: set[Unit] = set()
    new = []
    for turn in episode.turns:
        units = dict.fromkeys(
            (str(turn.info.get("kind", "act")), str(identity)) for identity in turn.info.get("evidence") or ()
        )
        new.append([unit for unit in units if unit not in seen])
        seen.update(units)
    return new


def _gets_answer_reward(episode: Episode) -> NDArray[np.bool_]:
    """Returns a mask [turns] of an episode's answer turns, and of the turn with which it reached a limit.

    Without the latter, overflowing a limit would avoid the cost of a wrong answer.
    """
    mask = np.array([not turn.uses_tool for turn in episode.turns])
    mask[-1] |= episode.end == "truncated"
    return mask


@dataclass(kw_only=True)
class ICA(Method):
    """Rewards a tool turn for obtaining evidence with which the group's episodes succeeded more often than without.

    Δ(unit)        = P(success | obtained the unit) − P(success | did not), within the group
    A(tool turn)   = standardize(1 if it first obtained a kept unit with Δ > 0, else 0), among the tool turns
    A(answer turn) = standardize(`right`, `wrong` or `unanswered`), among the episodes
    """

    gives_base: ClassVar[bool] = True

    keep: float = 1.0
    """This share of each tool's units with Δ > 0 is kept, rounded up and with ties. The paper uses 0.1."""
    skip_common: bool = True
    """An unrewarded turn that obtained a unit which every episode obtained gets an advantage of 0, and not less."""
    right: float = 1.0
    """A successful episode's answer gets this reward."""
    wrong: float = -1.0
    """A wrong answer gets this reward, before any relief."""
    unanswered: float = -1.0
    """An episode with no answer gets this reward."""
    relief: float = 0.5
    """Using the whole tool budget takes this share off a wrong answer's cost."""
    idle_relief: bool = False
    """Gives relief also for the budget spent on turns that were invalid or obtained nothing new."""

    def __post_init__(self) -> None:
        require(0 < self.keep <= 1, "credit.ica.keep must be above 0 and at most 1.")
        require(0 <= self.relief <= 1, "credit.ica.relief must be between 0 and 1.")

    def requires(self) -> Collection[Requirement]:
        return ["evidence"]

    def credit(self, scored: Scored) -> Credit:
        episodes = scored.group.episodes
        acquired = [introduced(episode) for episode in episodes]
        new = [units for turns in acquired for units in turns]
        delta = self._deltas(episodes, acquired)
        kept = self._kept(delta)
        is_tool = np.array([turn.uses_tool for turn in scored.turns])
        earned = np.array([any(unit in kept for unit in units) for units in new], dtype=float)

        outcomes = np.array([episode.reward for episode in episodes])
        # What other methods added is in the environment's units, which the answer's reward is not.
        shaping = (scored.rewards - outcomes) / (1.0 if is_tied(outcomes) else np.ptp(outcomes))
        answers = np.array(list(map(self._answer_reward, episodes))) + shaping
        answer_masks = [_gets_answer_reward(episode) for episode in episodes]
        is_answer = np.concatenate(answer_masks)
        judged = np.array([mask.any() for mask in answer_masks])
        outcome = np.zeros(len(episodes))
        outcome[judged] = standardize(answers[judged])
        # With no episode that lacks a unit, the group says nothing against it. It may well be a necessary first hop.
        common = set.intersection(*({unit for units in turns for unit in units} for turns in acquired))
        unjudged = np.array([self.skip_common and not common.isdisjoint(units) for units in new]) & (earned == 0)
        compared = is_tool & ~unjudged
        tool = np.zeros_like(earned)
        tool[compared] = standardize(earned[compared])
        answer = scored.on_turns(outcome) * is_answer
        parts = {
            "tool_reward": np.where(is_tool, earned, np.nan),
            "answer_reward": np.where(is_answer, scored.on_turns(answers), np.nan),
        }
        evidence = [
            [{"tool": unit[0], "id": unit[1], "delta": float(delta[unit]), "kept": unit in kept} for unit in units]
            for units in new
        ]
        details = {"evidence": [units or None for units in evidence]}
        return Credit(answer + tool, parts, details=details, terms={"tool": tool, "answer": answer})

    def explain(self) -> dict[str, Meaning]:
        return {
            "tool": Meaning("The tool reward, standardised among the group's tool turns. It is 0 on any other turn."),
            "answer": Meaning("The answer reward, standardised among the episodes. It is 0 on a turn without one."),
            "tool_reward": Meaning(
                "1 if this turn was the episode's first to obtain a kept unit of evidence, and otherwise 0.",
                absent="This turn used no tool that reports evidence.",
            ),
            "answer_reward": Meaning(
                "The reward for a right, a wrong or a missing answer, with any relief for the tool budget used.",
                absent="A tool turn gets it only if the episode reached a limit there.",
            ),
        }

    def _deltas(self, episodes: list[Episode], acquired: list[list[list[Unit]]]) -> dict[Unit, Fraction]:
        """Returns each unit's Δ, as a fraction so that ties are exact."""
        outcomes: dict[Unit, list[bool]] = defaultdict(list)
        for episode, turns in zip(episodes, acquired, strict=True):
            for units in turns:
                for unit in units:
                    outcomes[unit].append(episode.success)
        count = len(episodes)
        wins = sum(episode.success for episode in episodes)
        return {
            unit: Fraction(sum(successes), len(successes)) - Fraction(wins - sum(successes), count - len(successes))
            if len(successes) < count
            else Fraction(0)
            for unit, successes in outcomes.items()
        }

    def _kept(self, delta: Mapping[Unit, Fraction]) -> set[Unit]:
        """Returns the best `keep` of each tool's units with Δ > 0."""
        kept = set()
        for tool in {tool for tool, _ in delta}:
            helpful = {unit: value for unit, value in delta.items() if unit[0] == tool and value > 0}
            best = sorted(helpful.values(), reverse=True)[: math.ceil(Fraction(str(self.keep)) * len(helpful))]
            kept |= {unit for unit, value in helpful.items() if value >= best[-1]}
        return kept

    def _answer_reward(self, episode: Episode) -> float:
        """Returns `right`, `unanswered`, or `wrong` less the relief for the tool budget that was used."""
        last = episode.turns[-1]
        if episode.success:
            return self.right
        # Where the environment does not say, an episode that it ended on an answer turn was answered.
        says = any("budget_used" in turn.info or "answered" in turn.info for turn in episode.turns)
        if not (last.info.get("answered") if says else episode.end == "finished" and not last.uses_tool):
            return self.unanswered
        used = np.maximum.accumulate([float(turn.info.get("budget_used", 0)) for turn in episode.turns])
        idle = [
            (turn.uses_tool and not units) or turn.info.get("kind") == "invalid"
            for turn, units in zip(episode.turns, introduced(episode), strict=True)
        ]
        wasted = 0.0 if self.idle_relief else np.diff(used, prepend=0)[idle].sum()
        return float(self.wrong * (1 - self.relief * (used[-1] - wasted)))
