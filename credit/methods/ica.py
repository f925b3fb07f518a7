"""ICA (arXiv 2602.10863)."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.protocol import Credit, Method, Requirement, Scored
from counterturn.credit.core.standardize import is_tied, standardize
from counterturn.envs.core.episode import Episode
from counterturn.envs.core.errors import require

Unit = tuple[str, str]
"""The tool that obtained a piece of evidence, and its id."""


def introduced(episode: Episode) -> list[list[Unit]]:
    """For each turn, the units that no earlier turn had obtained."""
    seen: set[Unit] = set()
    new = []
    for turn in episode.turns:
        units = dict.fromkeys((str(turn.info.get("kind", "act")), str(own)) for own in turn.info.get("evidence") or ())
        new.append([unit for unit in units if unit not in seen])
        seen.update(units)
    return new


def _bears_the_answer(episode: Episode) -> NDArray[np.bool_]:
    """Its answer turns, and the turn with which it ran into a limit. Otherwise an overflow would be an escape."""
    bears = np.array([not turn.uses_tool for turn in episode.turns])
    bears[-1] |= episode.end == "truncated"
    return bears


@dataclass(kw_only=True)
class ICA(Method):
    """Pays a tool turn for bringing evidence with which the group's episodes succeeded more often than without."""

    gives_base: ClassVar[bool] = True

    keep: float = 1.0
    """Of each tool's units with Δ > 0, the share that is kept, rounded up and with ties. The paper's is 0.1."""
    skip_common: bool = True
    """An unpaid turn that brought a unit which every episode acquired gets an advantage of 0, and not less."""
    right: float = 1.0
    """The answer's reward for a success."""
    wrong: float = -1.0
    """The answer's reward for a wrong one, before any relief."""
    unanswered: float = -1.0
    """The answer's reward where there is none."""
    relief: float = 0.5
    """The share of a wrong answer's cost that a search of the whole tool budget takes off."""
    idle_relief: bool = False
    """Gives relief also for the budget of turns that were invalid or brought nothing new."""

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
        bearing = [_bears_the_answer(episode) for episode in episodes]
        bears, judged = np.concatenate(bearing), np.array([own.any() for own in bearing])
        outcome = np.zeros(len(episodes))
        outcome[judged] = standardize(answers[judged])
        advantage = scored.on_turns(outcome) * bears
        # With no episode that lacks a unit, the group says nothing against it. It may well be a necessary first hop.
        common = set.intersection(*({unit for units in turns for unit in units} for turns in acquired))
        unjudged = np.array([self.skip_common and not common.isdisjoint(units) for units in new]) & (earned == 0)
        compared = is_tool & ~unjudged
        advantage[compared] += standardize(earned[compared])
        parts = {
            "tool_reward": np.where(is_tool, earned, np.nan),
            "answer_reward": np.where(bears, scored.on_turns(answers), np.nan),
        }
        evidence = [
            [{"tool": unit[0], "id": unit[1], "delta": float(delta[unit]), "kept": unit in kept} for unit in units]
            for units in new
        ]
        return Credit(advantage, parts, details={"evidence": [own or None for own in evidence]})

    def _deltas(self, episodes: list[Episode], acquired: list[list[list[Unit]]]) -> dict[Unit, Fraction]:
        """P(success | acquired) − P(success | did not), in fractions so that ties are exact."""
        outcomes: dict[Unit, list[bool]] = defaultdict(list)
        for episode, turns in zip(episodes, acquired, strict=True):
            for units in turns:
                for unit in units:
                    outcomes[unit].append(episode.success)
        count, wins = len(episodes), sum(episode.success for episode in episodes)
        return {
            unit: Fraction(sum(own), len(own)) - Fraction(wins - sum(own), count - len(own))
            if len(own) < count
            else Fraction(0)
            for unit, own in outcomes.items()
        }

    def _kept(self, delta: Mapping[Unit, Fraction]) -> set[Unit]:
        kept = set()
        for tool in {tool for tool, _ in delta}:
            helpful = {unit: own for unit, own in delta.items() if unit[0] == tool and own > 0}
            best = sorted(helpful.values(), reverse=True)[: math.ceil(Fraction(str(self.keep)) * len(helpful))]
            kept |= {unit for unit, own in helpful.items() if own >= best[-1]}
        return kept

    def _answer_reward(self, episode: Episode) -> float:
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
