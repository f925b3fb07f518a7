"""Defines the data that the hooks of a `Method` take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.standardize import Floats, is_tied
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.images import with_content
from counterturn.envs.core.protocol import Message


def forfeited(group: Group) -> NDArray[np.bool_]:
    """Returns a mask [episodes] of the forfeited episodes, such as those whose reply made the environment raise."""
    return np.array([episode.end == "forfeited" for episode in group.episodes], dtype=bool)


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Asks the learner for the log-probabilities of a text after one turn, perhaps with another observation.

    It costs a forward pass and no sampling. The answer arrives in `Scored.answers`.
    """

    episode: int
    """The episode's index in the group."""
    turn: int
    """The index of the last turn in the context, which includes its observation. -1 asks before the first turn."""
    contents: Sequence[str] | None = None
    """Replaces the text and images of each message of that turn's observation. None leaves them as they were."""
    text: str | None = None
    """The text to score. None scores the tokens of the action that really came next."""
    prefix: str = ""
    """What comes just before `text`, and is not scored."""
    as_reply: bool = False
    """Scores `text` as what the policy says, after closing any reasoning that the chat template opens."""
    same_length: bool = False
    """Cuts each content, or repeats its last token, to the length of the one that it replaces."""
    hint: str = ""
    """A text that follows the observation as the user's. It is left out where the model has no positions for it."""

    def edited(self, observation: list[Message]) -> list[Message]:
        """Returns the observation as this probe shows it."""
        if self.contents is None:
            return observation
        return [with_content(*pair) for pair in zip(observation, self.contents, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """Makes the policy write guidance for itself before each action.

    The policy answers `cue`, is told `then`, and acts. Both replies are trained, and the environment sees only the
    action.
    """

    cue: str
    """The text that follows each observation and asks for the guidance."""
    then: str
    """The text that follows the guidance and asks for the action."""
    max_tokens: int | None = None
    """The most tokens of the guidance. By default it has the same limit as an action."""


@dataclass(frozen=True, kw_only=True)
class Head:
    """Describes an auxiliary linear head on the policy's last hidden state before each action.

    The head solves one classification problem for each slot, and is trained toward `Method.head_labels`.
    """

    classes: Sequence[int]
    """The number of classes in each slot."""
    weight: float = 0.1
    """The weight of the head's loss, which is added to the policy loss."""
    lr: float = 1e-3
    """The head's own learning rate."""


@dataclass(frozen=True, kw_only=True)
class ValueHead(Head):
    """Describes an auxiliary head that gives one number before each action, which arrives in `Scored.values`.

    It starts at 0, and is trained toward `Credit.value_targets` by squared error. No gradient reaches the policy.
    """

    classes: Sequence[int] = field(default=(1,), init=False)
    weight: float = field(default=1.0, init=False)
    lr: float = 0.2
    """The head's own learning rate. At any width of the model, an update moves a value by at most about this much."""


@dataclass(frozen=True, kw_only=True)
class Scored:
    """Holds the input of `Method.credit`: a group without its failed episodes, and what was computed about it.

    An array [episodes] follows `group.episodes`. An array [turns] runs over the turns of the first episode, then those
    of the second, and so on. Log-probabilities are per token, at temperature 1, under the weights at the start of the
    step. Each trained branch is a further episode at the end of the group, as `Branch.trained` describes.
    """

    group: Group
    rewards: Floats
    """The rewards [episodes] after every method's `reshape`. `Episode.reward` keeps the unshaped value."""
    actions: Sequence[Floats] = ()
    """For each turn, the log-probabilities [tokens] of its action. It is empty without a probe or a teacher."""
    answers: Sequence[tuple[Probe, Floats]] = ()
    """This method's probes in order, each with the log-probabilities [tokens] of the text that it scored."""
    branches: Sequence[tuple[Branch, Episode]] = ()
    """This method's branches, each with its rollout. Those that failed, or did not fit the budget, are missing."""
    head_kl: Floats | None = None
    """The KL [turns] from the labels to this method's head, averaged over the labelled slots. None with no head."""
    values: Floats | None = None
    """What this method's `ValueHead` gives before each action, [turns]. None with no such head."""
    teacher: Sequence[Floats] = ()
    """For each turn, the log-probabilities [tokens] of its action under `Method.teacher_model`, if there is one."""
    totals: Mapping[str, float] = field(default_factory=dict)
    """The sums of `Method.scored_statistics` over the batch. It is empty within that hook itself."""

    @cached_property
    def turns(self) -> list[Turn]:
        """Returns the turns of all episodes, in the order of an array [turns]."""
        return [turn for episode in self.group.episodes for turn in episode.turns]

    @cached_property
    def reward_std(self) -> float:
        """Returns the sample standard deviation of the unshaped rewards, which is exactly 0 if they are tied."""
        rewards = [episode.reward for episode in self.group.episodes]
        return 0.0 if is_tied(rewards) else float(np.std(rewards, ddof=1))

    def index(self, episode: int, turn: int) -> int:
        """Returns the position of an episode's turn in an array [turns]."""
        return sum(len(earlier.turns) for earlier in self.group.episodes[:episode]) + turn

    def on_turns(self, per_episode: ArrayLike) -> Floats:
        """Repeats each episode's value on its turns: [episodes] -> [turns]."""
        return np.repeat(np.asarray(per_episode, np.float64), [len(episode.turns) for episode in self.group.episodes])


@dataclass(frozen=True)
class Credit:
    """Holds the result of `Method.credit` for one group. Arrays [turns] are in the order of `Scored.turns`."""

    advantage: Floats
    """The advantage [turns], which must be finite. The learner applies a turn's value to each token of its action."""
    parts: Mapping[str, Floats] = field(default_factory=dict)
    """Named arrays [turns] that explain the advantage, stored with the episodes. NaN marks a turn with no value."""
    statistics: Mapping[str, float] = field(default_factory=dict)
    """Named numbers that are summed over the step's groups on all ranks, and passed to `Method.advance`."""
    details: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Named lists [turns] of JSON data, stored with the episodes. None marks a turn with no value."""
    terms: Mapping[str, Floats] = field(default_factory=dict)
    """Named arrays [turns] that sum to `advantage`, which the viewer shows as that sum. Without them it is one term."""
    token_advantage: Floats | None = None
    """An advantage [tokens] for each token of each turn's action, in order, which is added to its turn's."""
    value_targets: Floats | None = None
    """What the method's `ValueHead` is trained toward, [turns]. NaN marks a turn with no target."""


@dataclass(frozen=True)
class Meaning:
    """Explains one of a method's parts or terms to a reader of the viewer."""

    text: str
    """A sentence that says what it is."""
    absent: str = ""
    """A sentence that says why a turn may have no value."""
