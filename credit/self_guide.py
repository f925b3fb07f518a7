"""Self-Guide (arXiv 2604.03098)."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from counterturn.credit.protocol import Credit, Guidance, Method, Scored
from counterturn.credit.standardize import Floats, is_tied
from counterturn.envs.episode import Group, Turn
from counterturn.envs.errors import require
from counterturn.envs.speech import spoken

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
    """The labels' sum goes into the episode's reward, or each label to its own turn's advantage."""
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
        labels = np.array([np.nansum(list(map(label_of, episode.turns))) for episode in group.episodes])
        return rewards + self.trust * self.reward * labels if self.scope == "episode" else rewards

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
        # There z cancels λ, and the smallest trust moves the policy as far as the fullest.
        decided = is_tied(outcomes) and not is_tied(self.reshape(scored.group, outcomes))
        parts["labels_decide"] = np.full_like(earned, decided)
        return Credit(earned * (self.scope == "turn"), parts)
