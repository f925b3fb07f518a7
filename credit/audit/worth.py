"""Estimates each turn's worth from forked rollouts, and collects the other facts that the audit needs about it.

A turn's worth is the mean reward of forks from after it, less that of forks from before it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner
from counterturn.credit.core.origins import played_branches
from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Scored
from counterturn.credit.core.standardize import Floats, center, is_tied, standardize
from counterturn.credit.methods.fork import Fork
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import spoken

REFERENCE_FORKS = "of the audit"
"""The name of `ReferenceForks` among the methods. No class can have it, and in a message it follows "The method"."""
SETS = FIRST, SECOND, CONTROL = "first", "second", "control"
"""Three independent sets of forks. The first gives the worth, the second its noise, and the third is scored."""


@dataclass(kw_only=True)
class ReferenceForks(Method):
    """Rolls out the audit's forks from every turn.

    It uses `examine`, since the token budget of `branches` would leave some turns without any.
    """

    forks: int
    """The number of forks from each turn, in each set."""

    def requires(self) -> Collection[Requirement]:
        return ["fork"]

    async def examine(self, group: Group, examiner: Examiner) -> None:
        episodes = [episode for episode in group.episodes if not episode.origin]  # Trained branches come last.
        prompts = [episode.prompt for episode in episodes]

        def branches(label: str, e: int, t: int) -> list[Branch]:
            # The episodes with one start pool their forks from it.
            count = self.forks if t else min(self.forks, -(-2 * self.forks // prompts.count(prompts[e])))
            # The forks before and after a turn share their random numbers, which steadies their difference.
            return [Branch(episode=e, turn=t, label=label, seed=derive_seed(label, e, n)) for n in range(count)]

        places = [(e, t) for e, episode in enumerate(episodes) for t in range(len(episode.turns))]
        await examiner.play([branch for place in places for label in SETS for branch in branches(label, *place)])


@dataclass(frozen=True, kw_only=True)
class Turns:
    """Holds the audit's facts about the turns of some groups. Each array is [turns], in the order of `Scored.turns`."""

    group: NDArray[np.int64]
    """The number of the turn's group, counted from 0."""
    index: NDArray[np.int64]
    """The turn's index in its episode."""
    worth: Floats
    second_worth: Floats
    control: Floats
    """`worth`, `second_worth` and `control` are the turn's worth by each of the three sets of forks."""
    value: Floats
    second_value: Floats
    """`value` and `second_value` are the mean rewards of the first two sets' forks from before the turn."""
    reward: Floats
    """The episode's reward less its group's mean."""
    standard_reward: Floats
    """The episode's reward, standardised within its group."""
    tied: NDArray[np.bool_]
    """Whether the group's rewards have zero variance."""
    bits: Floats
    """The information that the turn gained, from `info["bits"]`. NaN where the environment reports none."""
    ends: NDArray[np.bool_]
    """Whether the turn is the last of a finished episode."""
    repeats: NDArray[np.bool_]
    """Whether the same action was taken earlier in the episode."""
    tokens: NDArray[np.int64]
    """The length of the action."""

    @classmethod
    def of(cls, group: Group, number: int) -> "Turns":
        """Builds the arrays for one group, which must hold the forks of `ReferenceForks` and no failed episodes."""
        episodes = group.episodes
        rewards = np.array([episode.reward for episode in group.episodes], dtype=np.float64)
        played = played_branches(group, REFERENCE_FORKS)
        scored = Scored(group=group, rewards=rewards)

        def by(label: str) -> Credit:
            branches = [(branch, rollout) for branch, rollout in played if branch.label == label]
            return Fork().credit(Scored(group=group, rewards=rewards, branches=branches))

        first = by(FIRST)
        second = by(SECOND)
        count = len(scored.turns)
        return cls(
            group=np.full(count, number),
            index=np.concatenate([np.arange(len(episode.turns)) for episode in episodes]),
            worth=first.advantage,
            second_worth=second.advantage,
            control=by(CONTROL).advantage,
            value=first.parts["value"],
            second_value=second.parts["value"],
            reward=scored.on_turns(center(rewards)),
            standard_reward=scored.on_turns(standardize(rewards)),
            tied=np.full(count, is_tied(rewards)),
            bits=np.array([_bits(turn) for turn in scored.turns]),
            ends=np.array(
                [
                    turn is episode.turns[-1] and episode.end == "finished"
                    for episode in episodes
                    for turn in episode.turns
                ]
            ),
            repeats=np.array([again for episode in episodes for again in _repeats(episode)]),
            tokens=np.array([len(turn.action) for turn in scored.turns]),
        )

    @classmethod
    def joined(cls, parts: Sequence["Turns"]) -> "Turns":
        """Concatenates the arrays of several groups."""
        return cls(
            **{field.name: np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)}
        )

    @property
    def episode(self) -> NDArray[np.int64]:
        """Returns the number of each turn's episode, counted from 0 over all groups."""
        return np.asarray(np.cumsum(self.index == 0) - 1)


def _bits(turn: Turn) -> float:
    bits = turn.info.get("bits")
    return float(bits) if isinstance(bits, int | float) else np.nan


def _repeats(episode: Episode) -> list[bool]:
    """Returns whether each action was taken earlier in the episode, ignoring reasoning, letter case and spacing."""
    first: dict[str, int] = {}
    actions = []
    for turn in episode.turns:
        functions = [call.get("function") for call in turn.message.get("tool_calls") or ()]
        actions.append(f"{spoken(turn.message.get('content'))} {functions}")
    return [first.setdefault("".join(text.casefold().split()), index) < index for index, text in enumerate(actions)]
