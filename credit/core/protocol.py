"""What a credit method is: a function of a whole group, which may first ask the learner questions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner, Scorer, ScorerLesson
from counterturn.credit.core.standardize import Floats, is_tied
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.images import with_content
from counterturn.envs.core.protocol import Message

Requirement = Literal["fork", "frozen", "frozen_logprobs", "gold_answer", "evidence"]
"""An environment that can fork; replicas of an earlier policy; that they can score given actions too; an environment
that knows the answer; one that reports evidence."""


def forfeited(group: Group) -> NDArray[np.bool_]:
    """Marks the episodes that ended because the environment raised an error at the policy's reply."""
    return np.array([episode.end == "forfeited" for episode in group.episodes], dtype=bool)


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Asks for the log-probabilities of some text after one turn of an episode, perhaps with another observation."""

    episode: int
    turn: int
    """-1 asks before the first turn."""
    contents: Sequence[str] | None = None
    """Replaces the text and images of each message of that turn's observation. None leaves them as they were."""
    text: str | None = None
    """The text to score. None scores the tokens of the action that really came next."""
    as_reply: bool = False
    """Scores `text` as what the policy says, after closing any reasoning that the chat template opens."""
    same_length: bool = False
    """Cuts each content, or repeats its last token, to the length of the one that it replaces."""

    def edited(self, observation: list[Message]) -> list[Message]:
        if self.contents is None:
            return observation
        return [with_content(*pair) for pair in zip(observation, self.contents, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """A way of acting: the policy answers `cue` for itself, is told `then`, and acts. Both replies are trained."""

    cue: str
    then: str
    max_tokens: int | None = None
    """Of the first reply. By default it has as many as an action."""


@dataclass(frozen=True, kw_only=True)
class Head:
    """A linear head on the policy's last hidden state before each action, trained toward `Method.head_labels`."""

    classes: Sequence[int]
    """How many each slot has."""
    weight: float = 0.1
    """Of its loss beside the policy's."""
    lr: float = 1e-3
    """The head's own learning rate."""


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A group without its failed episodes, and what the learner found out about it.

    Arrays "per turn" run over the turns of the first episode, then those of the second, and so on.
    Log-probabilities are per token, at temperature 1, under the weights at the start of the step.
    """

    group: Group
    rewards: Floats
    """Per episode, after every method has reshaped them. Each episode keeps its unshaped `reward`."""
    actions: Sequence[Floats] = ()
    """Per turn, the log-probabilities of its action. Given to methods that ask probes."""
    answers: Sequence[tuple[Probe, Floats]] = ()
    """This method's probes, each with its answer."""
    branches: Sequence[tuple[Branch, Episode]] = ()
    """This method's branches, each as it was played. Those that failed, or did not fit the budget, are missing."""
    head_kl: Floats | None = None
    """Per turn, the KL from the labels to this method's head, averaged over the labelled slots. None with no head."""

    @cached_property
    def turns(self) -> list[Turn]:
        return [turn for episode in self.group.episodes for turn in episode.turns]

    @cached_property
    def reward_std(self) -> float:
        """The sample standard deviation of the unshaped rewards."""
        rewards = [episode.reward for episode in self.group.episodes]
        return 0.0 if is_tied(rewards) else float(np.std(rewards, ddof=1))

    def index(self, episode: int, turn: int) -> int:
        """Where a turn stands in arrays per turn."""
        return sum(len(earlier.turns) for earlier in self.group.episodes[:episode]) + turn

    def on_turns(self, per_episode: ArrayLike) -> Floats:
        """Repeats each episode's value on its turns."""
        return np.repeat(np.asarray(per_episode, np.float64), [len(episode.turns) for episode in self.group.episodes])


@dataclass(frozen=True)
class Credit:
    advantage: Floats
    """Per turn."""
    parts: Mapping[str, Floats] = field(default_factory=dict)
    """Named values per turn that explain it, stored with the episodes. NaN where a turn has none."""
    statistics: Mapping[str, float] = field(default_factory=dict)
    """Summed over the step's groups on all ranks, and handed to `Method.advance`."""
    details: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Named JSON data per turn, stored with the episodes. None where a turn has none."""


class Method:
    """A dataclass whose fields are the recipe's `credit.<method>.*` keys. Every step below is optional.

    @dataclass
    class Brevity(Method):
        weight: float = 0.1

        def credit(self, scored):
            length = standardize([len(turn.action) for turn in scored.turns])
            return Credit(-self.weight * length, parts={"length": length})
    """

    gives_base: ClassVar[bool] = False
    """True if the advantage replaces GRPO's; otherwise it is added to it."""

    def requires(self) -> Collection[Requirement]:
        """What start-up must find, or say is missing."""
        return ()

    def way_of_acting(self) -> Guidance | None:
        return None

    def on_step(self, step: int, steps: int) -> None:
        """Called on every rank before the credit of a step, from 1 to `steps`. It is for schedules.

        `steps` stays what the run began with when it is resumed with more, and equals `step` from there on.
        """

    def batch_statistics(self, group: Group) -> Mapping[str, float]:
        """Numbers that are summed over the step's whole batch, on all ranks, before any credit is given."""
        return {}

    def on_batch(self, statistics: Mapping[str, float]) -> None:
        """Takes those sums. What it sets must follow from them and the state, since it may be called again."""

    def auxiliary_head(self) -> Head | None:
        return None

    def head_labels(self, group: Group) -> NDArray[np.int64]:
        """For a method with a head, [turns, slots]: each slot's right class, or -1 where it is not known."""
        raise NotImplementedError(f"{type(self).__name__} declares a head, and needs head_labels too.")

    def branches(self, group: Group) -> list[Branch]:
        """For a method that requires `fork`, most wanted first. A rollout worker calls it, on a copy with no state."""
        return []

    def scorer_models(self) -> Mapping[str, Scorer]:
        """The models that `examine` may ask, by name."""
        return {}

    async def examine(self, group: Group, examiner: Examiner) -> None:
        """Runs in a rollout worker, on a copy with no state, and writes what it finds into each `Turn.scores`."""

    def scorer_lessons(self, group: Group) -> Mapping[str, Sequence[ScorerLesson]]:
        """What an examined group teaches each learned scorer. Their actor calls it, on a copy with no state."""
        return {}

    def reshape(self, group: Group, rewards: Floats) -> Floats:
        """Changes the episodes' rewards before any method's `credit` runs."""
        return rewards

    def probes(self, group: Group) -> list[Probe]:
        return []

    def credit(self, scored: Scored) -> Credit:
        return Credit(np.zeros(len(scored.turns)))

    def advance(self, step: int, statistics: Mapping[str, float]) -> None:
        """Called on every rank after each step. This is the only place where a method's state may change."""

    def state(self) -> dict[str, Any]:
        """JSON data that a checkpoint keeps."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state` gave."""
