"""Runs one training step: forward, assign credit, loss and metrics for each micro-batch, and then the update."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import torch
from torch import Tensor

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.records import Credit
from counterturn.credit.core.trained import is_scored
from counterturn.envs.core.episode import Group
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.ahead import PassesAhead
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.group_batch import GroupBatch, attach_routes
from counterturn.learner.training.logprobs import by_sequence
from counterturn.learner.training.micro_batch import MicroBatch, Minibatch
from counterturn.learner.training.minibatches import assign_minibatches
from counterturn.learner.training.objective import Objective
from counterturn.learner.training.optimizer import NotFinite, Optimizer
from counterturn.learner.training.routes import replaying_pass, visiting_pass
from counterturn.learner.tree.cache import PassCache
from counterturn.learner.tree.passes import FILLER, Pass, TrainPass
from counterturn.learner.tree.prefix_tree import tree_size


@dataclass
class StepResult:
    """What one step did on one rank."""

    credits: dict[int, Credit] = field(default_factory=dict)
    """The credit of each of this rank's groups that had an episode to score, by group id."""
    sums: Counter[str] = field(default_factory=Counter)
    """The metrics, summed over this rank's action tokens, and the counts of `Routing`."""
    grad_norm: float = 0.0
    """The mean gradient norm, before clipping, of the updates that were applied."""
    skipped_updates: int = 0
    """How many updates were skipped because their gradient was not finite. It is the same on every rank."""


@dataclass(frozen=True, kw_only=True)
class _Forward:
    """The result of the forward stage for one micro-batch."""

    scores: Scores
    """The policy's scores of all trained tokens, with gradient."""
    by_sequence: list[Scores]
    """The same scores for each sequence, detached and on the CPU."""
    probes: list[Scores]
    """The scores of each probe of the groups that have no credit yet."""
    work: dict[str, int]
    """How many tokens it computed and scored."""


class Learner:
    """One rank of the trainer. It owns the optimiser, and turns groups of episodes into updates of `policy`.

    Credit is assigned between the forward and the backward pass, so a credit method can use the policy's
    log-probabilities without a pass of its own. The gradient does not depend on how groups are spread over ranks or
    packed into micro-batches, except for rounding. `reference` runs the reference model of the KL term, and
    `teacher` is the model that a credit method names as one.
    """

    def __init__(
        self,
        policy: Policy,
        chat: Chat,
        methods: CreditPipeline,
        options: LearnerOptions,
        loss: LossOptions,
        temperature: float = 1.0,
        reference: Callable[[Pass, float], Scores] | None = None,
        teacher: Policy | None = None,
    ) -> None:
        self.policy = policy
        self.chat = chat
        self.methods = methods
        self.options = options
        self.loss = loss
        self.temperature = temperature
        self.reference = reference
        self.teacher = teacher
        self.optimizer = Optimizer(policy, options)

    @property
    def _ahead(self) -> PassesAhead:
        budget = self.options.token_budget
        return PassesAhead(self.policy, self.methods, budget, self.temperature, self.reference, self.teacher)

    def step(self, groups: Sequence[Group], step: int, steps: int, dropped: Collection[int] = ()) -> StepResult:
        """Trains on this rank's groups, which may be none, for step `step` of `steps`. Every rank must call it.

        `dropped` holds the ids of the groups that dynamic sampling has dropped. They are not trained on.
        """
        result = StepResult()
        norms: list[float] = []
        batches = self._prepare([group for group in groups if group.id not in dropped])
        result.credits = {batch.group.id: empty for batch in batches if (empty := self.methods.left_out(batch.group))}
        batches = [batch for batch in batches if batch.group.id not in result.credits]
        result.sums.update(_distinct_work(batches))
        first, *later = minibatches = self._split_into_minibatches(batches, groups)
        self._ahead.score_reference(batches)
        self._ahead.score_teacher(batches)
        self._ahead.assign_credit(first, list(chain(*later)), result.sums)

        for members in minibatches:
            minibatch = Minibatch.pack(self.policy, members, self.options.token_budget)
            # Until the first update every ratio is 1. Rounding between two passes must not reach GSPO's narrow clip.
            updated = bool(norms)
            if updated and self.loss.ratio:
                self._ahead.score_split_sequences(minibatch, result.sums)
            self._accumulate_gradient(minibatch, updated, step - 1, result.sums)

            if minibatch.counts["all"]:
                try:
                    norms.append(self.optimizer.step(step, steps))
                except NotFinite:
                    result.skipped_updates += 1

        result.sums.update(self.policy.routing.take_counts())
        self.methods.advance(step, gather(self.methods.statistics))
        result.credits |= {batch.group.id: batch.credit for batch in batches if batch.credit}
        result.grad_norm = sum(norms) / max(1, len(norms))
        return result

    def zero_advantage_groups(self, groups: Sequence[Group]) -> list[int]:
        """Returns the ids of the groups whose final advantages are all zero. Every rank must call it.

        Dynamic sampling drops these groups. Only those with probes need a forward pass. A teacher and a value head
        learn from every group, so with either there are none.
        """
        if self.methods.teacher or self.methods.valuing:
            return []
        batches = [GroupBatch(group, self.chat, self.methods) for group in _scorable(groups)]
        attach_routes(batches)
        self._share_batch_statistics(batches)
        self._ahead.assign_trial_credit(batches)
        return [batch.group.id for batch in batches if not any(tokens.any() for tokens in batch.advantages)]

    def _accumulate_gradient(self, minibatch: Minibatch, updated: bool, version: int, sums: Counter[str]) -> None:
        """Runs each micro-batch forward, and backward once no later one continues from it."""
        objective = Objective(self.loss, self.methods.heads, self.policy.device)
        micro_batches = iter(minibatch.micro_batches)
        path: list[PassCache] = []
        open_losses: list[Tensor] = []
        idle_losses: list[Tensor] = []

        def loss_of(micro_batch: MicroBatch) -> Tensor:
            forward = self._forward(micro_batch, path, minibatch.probing)
            sums.update(forward.work)
            self._assign_credit(micro_batch, forward)
            loss, metrics = objective(micro_batch, forward.scores, forward.by_sequence, minibatch, updated, version)
            sums.update(metrics)
            return loss

        for move in minibatch.moves:
            losses = idle_losses if move.idle else open_losses
            if move.forward:
                losses.append(loss_of(MicroBatch() if move.idle else next(micro_batches)))
            else:
                losses.pop().backward()

    # The first two stages of a micro-batch. `Objective` has the other two.

    def _forward(self, micro_batch: MicroBatch, path: list[PassCache], probing: bool) -> _Forward:
        """Runs the policy with gradient, and then the probes on its KV cache. `path` is the open passes of a walk."""
        if micro_batch.visit:
            batch, visit = micro_batch.visit
            train_pass = visiting_pass(batch.trained, visit, path)
        else:
            asked = [probe for batch in micro_batch.without_credit for probe in batch.probes]
            sequences = [batch.trained[index] for batch, index, _ in micro_batch.members]
            train_pass = replaying_pass(sequences or [FILLER], asked)
        has_work = bool(micro_batch.members or micro_batch.visit)
        top_ids = None
        if self.loss.top_tokens and micro_batch.members:
            top_ids = micro_batch.collect(lambda batch: batch.top_ids, self.policy.device)
        helps_leader = bool(self.policy.context_group and self.policy.context_group.rank)
        with self.policy.routing.counting(has_work or helps_leader):
            scores: Scores = self.policy(train_pass, self.temperature, top_ids)

        probe_pass = train_pass.take_probes() if isinstance(train_pass, TrainPass) else None
        tokens, rows = (len(train_pass.tokens), len(train_pass.rows)) if has_work else (0, 0)
        computed = tokens + (len(probe_pass.tokens) if probe_pass else 0)
        layout = probe_pass or TrainPass([FILLER])
        with torch.no_grad():
            probes = by_sequence(self.policy(layout), layout.lengths) if probing else []
        return _Forward(
            scores=scores,
            by_sequence=by_sequence(scores, train_pass.lengths)[: len(micro_batch.members)],
            probes=probes,
            work={"tree_tokens": tokens, "computed_tokens": computed, "scored_tokens": rows},
        )

    def _assign_credit(self, micro_batch: MicroBatch, forward: _Forward) -> None:
        """Runs the credit methods on each group that has no credit yet, which gives it its advantages."""
        scores = {member[:2]: own for member, own in zip(micro_batch.members, forward.by_sequence, strict=True)}
        probes = iter(forward.probes)
        for batch in micro_batch.without_credit:
            actions = [scores[batch, index] for index in range(len(batch.sequences))]
            batch.take_scores(actions, list(islice(probes, len(batch.probes))))
            batch.assign_credit()

    # What comes before the micro-batches. Each of these is a collective.

    def _prepare(self, groups: Sequence[Group]) -> list[GroupBatch]:
        """Builds the token sequences and the probes of each group that has an episode to score."""
        batches = []
        for group in _scorable(groups):
            batch = GroupBatch(group, self.chat, self.methods, self.loss, self.policy.recurrent, self.policy.flat)
            batch.read_head_labels()
            batches.append(batch)
        attach_routes(batches)
        self._share_batch_statistics(batches)
        return batches

    def _share_batch_statistics(self, batches: Sequence[GroupBatch]) -> None:
        """Gives each credit method its statistics of the step's whole batch, summed over the ranks."""
        self.methods.on_batch(gather(self.methods.measure(batch.group for batch in batches)))

    def _split_into_minibatches(self, batches: Sequence[GroupBatch], groups: Sequence[Group]) -> list[list[GroupBatch]]:
        """Returns this rank's part of each mini-batch. Dropped and failed `groups` keep their places in the split."""
        count = self.options.minibatches
        minibatch_of = assign_minibatches(list(chain(*gather([group.id for group in groups]))), count)
        return [[batch for batch in batches if minibatch_of[batch.group.id] == index] for index in range(count)]


def _distinct_work(batches: Sequence[GroupBatch]) -> dict[str, int]:
    """Returns the least work that a step on these groups needs, with each distinct token computed once."""
    trained = [sequence for batch in batches for sequence in batch.sequences]
    probes = [probe for batch in batches for probe in batch.probes]
    tokens, pairs = tree_size(trained)
    all_tokens, all_pairs = tree_size(trained + probes) if probes else (tokens, pairs)
    return {
        "distinct_tokens": all_tokens,
        "probe_tokens": all_tokens - tokens,
        "attention_pairs": all_pairs,
        "probe_attention_pairs": all_pairs - pairs,
        "probe_scored_tokens": sum(len(probe.scored) for probe in probes),
    }


def _scorable(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if any(map(is_scored, group.episodes))]
