"""Implements Self-Guide (arXiv 2604.03098)."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Guidance, Meaning, Scored, forfeited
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
    """Returns the turn's self-label as 1, 0 or -1, or NaN if its guidance does not end in a label."""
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
    """Has the policy label its progress before each action, and rewards those labels for a part of the run.

        R ← R + λ × reward × mean(labels) × margin    if `bounded`
        R ← R + λ × reward × sum(labels)              otherwise, as in the paper

    A label is 1, 0 or −1, and the margin is the gap between the group's wins and losses. λ rises from 0 to 1 and falls
    back over the run. With `scope=turn`, each label goes to its turn's advantage and R stays as it is.
    """

    reward: float = 0.1
    """A positive label earns this much, and a negative one costs it. With 0, guidance is written but not rewarded."""
    start: float = 0.4
    """At this share of the run, the labels' weight λ begins to rise from 0."""
    full: float = 0.5
    """At this share of the run, λ reaches 1."""
    fade: float = 0.7
    """At this share of the run, λ begins to fall."""
    end: float = 0.8
    """At this share of the run, λ is 0 again."""
    scope: Literal["episode", "turn"] = "episode"
    """The labels go into the episode's reward, or each label to its own turn's advantage."""
    bounded: bool = True
    """Pays the labels' mean, as a share of the gap between wins and losses. With false, their sum, as in the paper."""
    cue: str = CUE
    """This text follows each observation, and asks for the guidance."""
    then: str = "Now act."
    """This text follows the guidance, and asks for the action."""
    max_tokens: int | None = None
    """The guidance has at most this many tokens. By default it has the same limit as an action."""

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
        labels = np.array([label_of(turn) for turn in scored.turns])
        episodes = scored.group.episodes
        earned = self.trust * self.reward * np.nan_to_num(labels)
        success = scored.on_turns([episode.success for episode in episodes])
        outcomes = np.array([e.reward for e in episodes])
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
        added = self._added(scored, earned)
        return Credit(added, parts, terms={"labels": added})

    def explain(self) -> dict[str, Meaning]:
        meanings = {
            "trust": Meaning("λ, the weight that the schedule gives the labels at this step, from 0 to 1."),
            "label_reward": Meaning(f"This turn's label of 1, 0 or −1, times λ and {self.reward:g}."),
            "unreadable": Meaning("1 if the guidance does not end in a label."),
            "labels_decide": Meaning(
                "1 if the group's rewards were all equal, so that only the labels rank its episodes."
            ),
            "labels": Meaning(
                "What the labels add directly: with scope=turn, or where the rewards are all equal. Otherwise they "
                "change the episode's reward, and so the base advantage."
            ),
        }
        for name in LABELS:
            meanings[name] = Meaning(f"1 if the policy labelled its progress {name}.")
            meanings[f"success_if_{name}"] = Meaning("1 if the episode succeeded.", f"The label was not {name}.")
        return meanings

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
        # Added to tied rewards, the labels would be standardised, which cancels λ. So they go to the advantage.
        earnings = self._earnings(scored.group)
        return scored.on_turns(center(np.where(forfeited(scored.group), earnings.min(), earnings)))
