"""Each turn's worth by forks, and what else the audit knows of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner
from counterturn.credit.core.origins import played_branches
from counterturn.credit.core.protocol import Credit, Method, Requirement, Scored
from counterturn.credit.core.standardize import Floats, center, is_tied, standardize
from counterturn.credit.methods.fork import Fork
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import spoken

YARDSTICK = "of the audit"
"""Its name among the methods. No class can have it, and it reads well after "The method" in a message."""
SETS = FIRST, SECOND, CONTROL = "first", "second", "control"
"""Three independent sets of forks. The first gives the worth, the second its noise, and the third is scored."""


@dataclass(kw_only=True)
class Yardstick(Method):
    """Plays the forks. It does so as an examination, since a budget would leave some turns without any."""

    forks: int
    """From each turn, in each set."""

    def requires(self) -> Collection[Requirement]:
        return ["fork"]

    async def examine(self, group: Group, examiner: Examiner) -> None:
        prompts = [episode.prompt for episode in group.episodes]

        def branches(label: str, e: int, t: int) -> list[Branch]:
            # The episodes with one start pool their forks from it.
            count = self.forks if t else min(self.forks, -(-2 * self.forks // prompts.count(prompts[e])))
            # The forks before and after a turn share their random numbers, which steadies their difference.
            return [Branch(episode=e, turn=t, label=label, seed=derive_seed(label, e, n)) for n in range(count)]

        places = [(e, t) for e, episode in enumerate(group.episodes) for t in range(len(episode.turns))]
        await examiner.play([own for place in places for label in SETS for own in branches(label, *place)])


@dataclass(frozen=True, kw_only=True)
class Turns:
    """Arrays over the turns of some groups, in the order in which methods give credit."""

    group: NDArray[np.int64]
    """Counted from 0."""
    index: NDArray[np.int64]
    """In its episode."""
    worth: Floats
    second_worth: Floats
    control: Floats
    """The worth by each set of forks."""
    value: Floats
    second_value: Floats
    """The mean reward of the first two sets' forks from before the turn."""
    reward: Floats
    standard_reward: Floats
    """The episode's, less its group's mean, and that over the group's spread."""
    tied: NDArray[np.bool_]
    bits: Floats
    """NaN where the environment reports none."""
    ends: NDArray[np.bool_]
    repeats: NDArray[np.bool_]
    tokens: NDArray[np.int64]

    @classmethod
    def of(cls, group: Group, number: int) -> "Turns":
        """For a group without failed episodes, which holds the yardstick's forks."""
        episodes, rewards = group.episodes, np.array([episode.reward for episode in group.episodes], dtype=np.float64)
        played, scored = played_branches(group, YARDSTICK), Scored(group=group, rewards=rewards)

        def by(label: str) -> Credit:
            branches = [own for own in played if own[0].label == label]
            return Fork().credit(Scored(group=group, rewards=rewards, branches=branches))

        first, second, count = by(FIRST), by(SECOND), len(scored.turns)
        return cls(
            group=np.full(count, number),
            index=np.concatenate([np.arange(len(own.turns)) for own in episodes]),
            worth=first.advantage,
            second_worth=second.advantage,
            control=by(CONTROL).advantage,
            value=first.parts["value"],
            second_value=second.parts["value"],
            reward=scored.on_turns(center(rewards)),
            standard_reward=scored.on_turns(standardize(rewards)),
            tied=np.full(count, is_tied(rewards)),
            bits=np.array([_bits(turn) for turn in scored.turns]),
            ends=np.array([turn is own.turns[-1] and own.end == "finished" for own in episodes for turn in own.turns]),
            repeats=np.array([again for own in episodes for again in _repeats(own)]),
            tokens=np.array([len(turn.action) for turn in scored.turns]),
        )

    @classmethod
    def joined(cls, parts: Sequence["Turns"]) -> "Turns":
        return cls(**{own.name: np.concatenate([getattr(part, own.name) for part in parts]) for own in fields(cls)})

    @property
    def episode(self) -> NDArray[np.int64]:
        return np.asarray(np.cumsum(self.index == 0) - 1)


def _bits(turn: Turn) -> float:
    bits = turn.info.get("bits")
    return float(bits) if isinstance(bits, int | float) else np.nan


def _repeats(episode: Episode) -> list[bool]:
    """Whether each action was taken earlier in the episode, apart from reasoning, letter case and spacing."""
    first: dict[str, int] = {}
    actions = (
        f"{spoken(turn.message.get('content'))} {[own.get('function') for own in turn.message.get('tool_calls') or ()]}"
        for turn in episode.turns
    )
    return [first.setdefault("".join(own.casefold().split()), index) < index for index, own in enumerate(actions)]
