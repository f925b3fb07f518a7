"""Self-Guide (arXiv 2604.03098)."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from counterturn.credit.core.protocol import Credit, Guidance, Method, Scored, forfeited
from counterturn.credit.core.standardize import Floats, center, is_tied
from counterturn.envs.core.episode import Group, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.speech import spoken

LABELS = {"positive": 1, "neutral": 0, "negative": -1}
LAST_WORD = re.compile(rf"\b({'|'.join(LABELS)})\W*$", re.ASCII)
CUE = (
    "Do not act yet. In a sentence or two, judge how your work on the task is going. "
    "End with `Progress: positive`, `Progress: neutral` or `Progress: negative`."
)


def label_of(turn: Turn) -> float:
    """1, 0 or -1, and NaN where the guidance does not end in a label."""
    found = LAST_WORD.search(spoken(turn.guidance).lower().replace("_", " "))
    return LABELS[found[1]] if found else np.nan


def _margin(group: Group, rewards: Floats) -> float:
    """Returns the gap in reward that labels must not close, which is 0 in a tied group.

    It is the gap between the worst win and the best loss. Where `success` does not divide the rewards so, it is the
    smallest gap between unequal rewards.
    """
    won = np.array([episode.success for episode in group.episodes], dtype=bool)
    if won.any() and not won.all() and rewards[won].min() > rewards[~won].max():
        return float(rewards[won].min() - rewards[~won].max())
    return float(min((high - low for low, high in pairwise(np.sort(rewards)) if not is_tied([low, high])), default=0))


@dataclass(kw_only=True)
class SelfGuide(Method):
    """The policy judges its progress before each action, and for a part of the run its judgements are rewarded."""

    reward: float = 0.1
    """What a positive label earns and a negative one costs. 0 leaves guidance alone."""
    start: float = 0.4
    """The share of the run at which λ begins to rise from 0."""
    full: float = 0.5
    """The share of the run at which λ reaches 1."""
    fade: float = 0.7
    """The share of the run at which λ begins to fall."""
    end: float = 0.8
    """The share of the run at which λ is 0 again."""
    scope: Literal["episode", "turn"] = "episode"
    """The labels go into the episode's reward, or each label to its own turn's advantage."""
    bounded: bool = True
    """Pays the labels' mean, as a share of the gap between wins and losses. With false, their sum, as in the paper."""
    cue: str = CUE
    """Follows each observation, and asks for the guidance."""
    then: str = "Now act."
    """Follows the guidance, and asks for the action."""
    max_tokens: int | None = None
    """Of the guidance: by default an action's."""

    def __post_init__(self) -> None:
        require(
            0 <= self.start <= self.full <= self.fade <= self.end <= 1,
            "credit.self_guide.start, full, fade and end are shares of the run from 0 to 1, in that order.",
        )
        require(
            not self.bounded or abs(self.reward) < 0.5,
            "credit.self_guide.reward must be below 0.5, or labels could put a loss above a win. "
            "For a larger one, set credit.self_guide.bounded=false.",
        )
        require(self.cue.strip() and self.then.strip(), "credit.self_guide.cue and then must not be empty.")
        require(self.max_tokens is None or self.max_tokens >= 1, "credit.self_guide.max_tokens must be at least 1.")
        self.on_step(1, 1)

    def way_of_acting(self) -> Guidance:
        return Guidance(cue=self.cue, then=self.then, max_tokens=self.max_tokens)

    def on_step(self, step: int, steps: int) -> None:
        share = step / steps
        self.trust = float(np.interp(share, [self.start, self.full, self.fade, self.end], [0, 1, 1, 0]))
        if self.full <= share <= self.fade:  # Also where a slope has no width.
            self.trust = 1.0

    def reshape(self, group: Group, rewards: Floats) -> Floats:
        if self.scope == "turn":
            return rewards
        return rewards + self._earnings(group) * (_margin(group, rewards) if self.bounded else 1.0)

    def credit(self, scored: Scored) -> Credit:
        labels, episodes = np.array([label_of(turn) for turn in scored.turns]), scored.group.episodes
        earned = self.trust * self.reward * np.nan_to_num(labels)
        success, outcomes = scored.on_turns([own.success for own in episodes]), np.array([e.reward for e in episodes])
        parts = {
            "trust": np.full_like(earned, self.trust),
            "label_reward": earned,
            "unreadable": np.isnan(labels) * 1.0,
        }
        for name, value in LABELS.items():
            parts[name] = (labels == value) * 1.0
            parts[f"success_if_{name}"] = np.where(labels == value, success, np.nan)
        decided = self.scope == "episode" and is_tied(outcomes) and not is_tied(self._earnings(scored.group))
        parts["labels_decide"] = np.full_like(earned, decided)
        return Credit(self._added(scored, earned), parts)

    def _earnings(self, group: Group) -> Floats:
        """Returns what each episode's labels earn, before any scaling to the group's rewards."""
        labels = np.array([np.nansum(list(map(label_of, episode.turns))) for episode in group.episodes])
        if self.bounded:
            labels = labels / [len(episode.turns) for episode in group.episodes]
        return np.asarray(self.trust * self.reward * labels)

    def _added(self, scored: Scored, earned: Floats) -> Floats:
        """Returns what is added to the base advantage of each turn, given what its own label `earned`."""
        tied = is_tied(scored.rewards)
        if self.scope == "turn":
            if tied or not self.bounded:
                return earned
            return earned * min(1.0, _margin(scored.group, scored.rewards) / float(scored.rewards.std(ddof=1)))
        if not (self.bounded and tied):
            return np.zeros_like(earned)
        # Added to tied rewards, the labels would be standardised, and count in full however small λ is.
        earnings = self._earnings(scored.group)
        return scored.on_turns(center(np.where(forfeited(scored.group), earnings.min(), earnings)))
