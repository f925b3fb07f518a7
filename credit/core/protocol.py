"""Defines `Method`, the base class of credit methods. The data that its hooks take and return is in `records.py`.

A credit method is an advantage estimator. It sees a whole group (the trajectories sampled for one task) and gives one
advantage to each turn. It works on numpy arrays and never holds the model: for log-probabilities it asks the learner
with a `Probe`, and for more rollouts it asks a rollout worker with a `Branch`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner, Scorer, ScorerExample
from counterturn.credit.core.records import Credit, Guidance, Head, Meaning, Probe, Scored
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Group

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
