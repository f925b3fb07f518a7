"""Defines `Method`, the base class of credit methods, and the data that its hooks take and return.

A credit method is an advantage estimator. It sees a whole group (the trajectories sampled for one task) and gives one
advantage to each turn. It works on numpy arrays and never holds the model: for log-probabilities it asks the learner
with a `Probe`, and for more rollouts it asks a rollout worker with a `Branch`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner, Scorer, ScorerExample
from counterturn.credit.core.standardize import Floats, is_tied
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.images import with_content
from counterturn.envs.core.protocol import Message

Requirement = Literal["fork", "frozen", "frozen_logprobs", "gold_answer", "evidence", "scored_batch"]
"""What a method can need from a run.

- `fork`: an environment that can continue an episode from one of its turns, for branches.
- `frozen`: inference replicas of the frozen policy, which is an earlier snapshot of the policy.
- `frozen_logprobs`: that those replicas can also score given actions.
- `gold_answer`: an environment that knows the right answer.
- `evidence`: an environment that reports which evidence each tool turn obtained.
- `scored_batch`: that the whole batch is scored before any group gets its credit, for `Method.scored_statistics`.
  That costs the learner a forward pass without gradient.
"""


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


class Method:
    """Assigns an advantage to each turn of a group. It is the base class of all credit methods.

    A subclass is a dataclass whose fields are the recipe's `credit.<method>.*` keys. Every hook is optional, and most
    methods override only `credit`. This one adds a penalty on long turns to GRPO's advantage:

        from dataclasses import dataclass
        from counterturn.credit import Credit, Method, standardize

        @dataclass
        class Brevity(Method):
            weight: float = 0.1

            def credit(self, scored):
                length = standardize([len(turn.action) for turn in scored.turns])  # [turns]
                return Credit(-self.weight * length, parts={"length": length})

    Save it as `brevity.py`, and train with `credit.method=brevity.py:Brevity credit.brevity.weight=0.2`. To replace
    GRPO's advantage, set `gives_base`. A built-in method is a file in `credit/methods` and a line in
    `credit.combine.METHODS`.

    Each process builds a separate instance from the keys. The hooks are called in this order:

    1. At start-up, in any process: `requires`, `way_of_acting`, `auxiliary_head`, `teacher_model` and
       `scorer_models`.
    2. In a rollout worker, once a group's episodes have ended: `branches`, then `examine`.
    3. On every learner rank, before the step's credit: `on_step`, then `probes` and `batch_statistics` for each of the
       rank's groups, then `on_batch`, then `keeps`. A method with a `Head` is also asked for `head_labels`.
    4. On the rank that holds a group, between the forward and the backward pass: `reshape`, `scored_statistics`, then
       `credit`.
    5. After the step's updates: `advance` on every learner rank, and `scorer_lessons` in the scorer actor.
    6. On the learner: `state` for a checkpoint, and `restore` on a resume.

    Only the learner's instances have state, and only `advance` may change it. Dynamic sampling (`rollout.resample`)
    runs 3 and 4 on candidate groups too, so those hooks may run more than once for a group. No hook sees a failed
    episode, or a turn that is not trained: `core/trained.py` makes that a part of the answer to the turn before it.
    """

    gives_base: ClassVar[bool] = False
    """True if this advantage replaces GRPO's, and false if it is added to the base advantage.

    At most one method of a run may set it.
    """

    def requires(self) -> Collection[Requirement]:
        """Returns what the method needs from the run. Start-up fails with a message if any of it is missing."""
        return ()

    def way_of_acting(self) -> Guidance | None:
        """Returns the guidance that the policy writes before each action, or None for plain rollouts."""
        return None

    def on_step(self, step: int, steps: int) -> None:
        """Tells the method which step is about to get its credit, from 1 to `steps`. Use it for schedules.

        When a run is resumed with more steps, `steps` stays what the run began with, and equals `step` from there on.
        """

    def batch_statistics(self, group: Group) -> Mapping[str, float]:
        """Returns numbers for one group, which are summed over the batch on all ranks and passed to `on_batch`."""
        return {}

    def on_batch(self, statistics: Mapping[str, float]) -> None:
        """Receives the sums of `batch_statistics`, before any group of the batch gets its credit.

        It may be called again in the same step, so whatever it sets must depend only on the sums and the state.
        """

    def keeps(self, group: Group) -> bool:
        """Returns whether to train on a group. One that any method does not keep is not scored, and gets no credit."""
        return True

    def teacher_model(self) -> str | None:
        """Returns the folder or name of a model that scores each action too, or None. It needs the same tokenizer."""
        return None

    def auxiliary_head(self) -> Head | None:
        """Returns the auxiliary head to train beside the policy, or None. All but a `ValueHead` need `head_labels`."""
        return None

    def head_labels(self, group: Group) -> NDArray[np.int64]:
        """Returns the head's targets [turns, slots]: each slot's right class, or -1 where it is not known."""
        raise NotImplementedError(f"{type(self).__name__} declares a head, and needs head_labels too.")

    def branches(self, group: Group) -> list[Branch]:
        """Returns the branches to roll out, most wanted first, since `rollout.branch_tokens` may not cover them all.

        The method must require `fork`. A rollout worker calls this, on an instance with no state. The results arrive in
        `Scored.branches`.
        """
        return []

    def scorer_models(self) -> Mapping[str, Scorer]:
        """Returns the scorer models that `examine` may ask, by name."""
        return {}

    async def examine(self, group: Group, examiner: Examiner) -> None:
        """Asks scorers or rolls out branches through `examiner`, and writes the findings into each `Turn.scores`.

        A rollout worker calls this, on an instance with no state. The scores travel with the group to `credit`.
        """

    def scorer_lessons(self, group: Group) -> Mapping[str, Sequence[ScorerExample]]:
        """Returns the training examples that an examined group gives each learned scorer, by the scorer's name.

        The scorer actor calls this, on an instance with no state.
        """
        return {}

    def reshape(self, group: Group, rewards: Floats) -> Floats:
        """Returns shaped rewards [episodes], given `rewards` [episodes]. It runs before any method's `credit`."""
        return rewards

    def probes(self, group: Group) -> list[Probe]:
        """Returns the texts that the learner should score for this group. The results arrive in `Scored.answers`."""
        return []

    def scored_statistics(self, scored: Scored) -> Mapping[str, float]:
        """Returns numbers for one scored group, which are summed over the batch on all ranks into `Scored.totals`.

        It is called only if the method requires `scored_batch`.
        """
        return {}

    def credit(self, scored: Scored) -> Credit:
        """Returns the advantage [turns] of one group. The default is all zeros, for a method that only reshapes."""
        return Credit(np.zeros(len(scored.turns)))

    def explain(self) -> Mapping[str, Meaning]:
        """Returns what the method's parts and terms mean, by their names. The class's docstring explains the whole."""
        return {}

    def advance(self, step: int, statistics: Mapping[str, float]) -> None:
        """Updates the method's state after a step, from the `Credit.statistics` summed over all ranks.

        It is called on every rank, and is the only hook in which the state may change.
        """

    def state(self) -> dict[str, Any]:
        """Returns the method's state as JSON data, for a checkpoint."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Loads the state that `state` returned."""
