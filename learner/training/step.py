"""Runs one training step: forward, assign credit, loss and metrics for each micro-batch, and then the update."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import torch
from torch import Tensor

from counterturn.credit.combine import CreditPipeline, is_scored
from counterturn.credit.core.protocol import Credit
from counterturn.envs.core.episode import Group
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.losses.aggregation import summed_loss, weigh_turn_kinds
from counterturn.learner.losses.policy import Tokens, TopTokens, importance_mask, policy_loss, token_kl
from counterturn.learner.model.aux_heads import head_kls
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.group_batch import GroupBatch, attach_routes
from counterturn.learner.training.logprobs import by_sequence, score_sequences
from counterturn.learner.training.micro_batch import Member, MicroBatch, Minibatch
from counterturn.learner.training.minibatches import assign_minibatches
from counterturn.learner.training.optimizer import NotFinite, Optimizer
from counterturn.learner.training.routes import replaying_pass, visiting_pass, without_routes
from counterturn.learner.tree.cache import PassCache
from counterturn.learner.tree.passes import FILLER, Pass, TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence, tree_size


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
    """The policy's scores of all action tokens, with gradient."""
    by_sequence: list[Scores]
    """The same scores for each sequence, detached and on the CPU."""
    probes: list[Scores]
    """The scores of each probe of the groups that have no credit yet."""
    work: dict[str, int]
    """How many tokens it computed and scored."""


@dataclass(frozen=True, kw_only=True)
class _Loss:
    """The result of the loss stage for one micro-batch."""

    total: Tensor
    """The scalar to call `backward` on."""
    tokens: Tokens
    per_token: Tensor
    clipped: Tensor


class Learner:
    """One rank of the trainer. It owns the optimiser, and turns groups of episodes into updates of `policy`.

    Credit is assigned between the forward and the backward pass, so a credit method can use the policy's
    log-probabilities without a pass of its own. The gradient does not depend on how groups are spread over ranks or
    packed into micro-batches, except for rounding. `reference` runs the reference model of the KL term.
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
    ) -> None:
        self.policy = policy
        self.chat = chat
        self.methods = methods
        self.options = options
        self.loss = loss
        self.temperature = temperature
        self.reference = reference
        self.optimizer = Optimizer(policy, options)

    def step(self, groups: Sequence[Group], step: int, steps: int, dropped: Collection[int] = ()) -> StepResult:
        """Trains on this rank's groups, which may be none, for step `step` of `steps`. Every rank must call it.

        `dropped` holds the ids of the groups that dynamic sampling has dropped. They are not trained on.
        """
        result = StepResult()
        norms: list[float] = []
        batches = self._prepare([group for group in groups if group.id not in dropped])
        result.sums.update(_distinct_work(batches))
        first, *later = minibatches = self._split_into_minibatches(batches, groups)
        self._score_reference(batches)
        self._assign_credit_ahead(first, list(chain(*later)), result.sums)

        for members in minibatches:
            minibatch = Minibatch.pack(self.policy, members, self.options.token_budget)
            # Until the first update every ratio is 1. Rounding between two passes must not reach GSPO's narrow clip.
            updated = bool(norms)
            if updated and self.loss.ratio:
                self._score_split_sequences(minibatch, result.sums)
            self._accumulate_gradient(minibatch, updated, step - 1, result.sums)

            if minibatch.counts["all"]:
                try:
                    norms.append(self.optimizer.step(step, steps))
                except NotFinite:
                    result.skipped_updates += 1

        result.sums.update(self.policy.routing.take_counts())
        self.methods.advance(step, gather(self.methods.statistics))
        result.credits = {batch.group.id: batch.credit for batch in batches if batch.credit}
        result.grad_norm = sum(norms) / max(1, len(norms))
        return result

    def zero_advantage_groups(self, groups: Sequence[Group]) -> list[int]:
        """Returns the ids of the groups whose final advantages are all zero. Every rank must call it.

        Dynamic sampling drops these groups. Only those with probes need a forward pass.
        """
        batches = [GroupBatch(group, self.chat, self.methods) for group in _scorable(groups)]
        attach_routes(batches)
        self._share_batch_statistics(batches)
        needed = [batch.sequences + batch.probes if batch.probes else [] for batch in batches]
        scores = iter(score_sequences(self.policy, list(chain(*needed)), self.options.token_budget))
        found = []
        for batch, sequences in zip(batches, needed, strict=True):
            logprobs = [next(scores).untempered for _ in sequences]
            if not batch.assign_credit(
                logprobs[: len(batch.sequences)], logprobs[len(batch.sequences) :]
            ).advantage.any():
                found.append(batch.group.id)
        return found

    def _accumulate_gradient(self, minibatch: Minibatch, updated: bool, version: int, sums: Counter[str]) -> None:
        """Runs each micro-batch forward, and backward once no later one continues from it."""
        micro_batches = iter(minibatch.micro_batches)
        path: list[PassCache] = []
        open_losses: list[Tensor] = []
        idle_losses: list[Tensor] = []

        def loss_of(micro_batch: MicroBatch) -> Tensor:
            forward = self._forward(micro_batch, path, minibatch.probing)
            sums.update(forward.work)
            if not micro_batch.members:  # It only joins the other ranks' collectives, or hands gradients on.
                return (forward.scores.logprobs.sum() + forward.scores.heads.sum()) * 0
            self._assign_credit(micro_batch, forward)
            loss = self._loss(micro_batch, forward, minibatch, updated)
            sums.update(self._metrics(micro_batch, loss, version))
            return loss.total

        for move in minibatch.moves:
            losses = idle_losses if move.idle else open_losses
            if move.forward:
                losses.append(loss_of(MicroBatch() if move.idle else next(micro_batches)))
            else:
                losses.pop().backward()

    # The four stages of a micro-batch.

    def _forward(self, micro_batch: MicroBatch, path: list[PassCache], probing: bool) -> _Forward:
        """Runs the policy with gradient, and then the probes on its KV cache. `path` is the open passes of a walk."""
        if micro_batch.visit:
            batch, visit = micro_batch.visit
            train_pass = visiting_pass(batch.sequences, visit, path)
        else:
            asked = [probe for batch in micro_batch.without_credit for probe in batch.probes]
            sequences = [batch.sequences[index] for batch, index, _ in micro_batch.members]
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
            batch.credit_from_scores(actions, list(islice(probes, len(batch.probes))))

    def _loss(self, micro_batch: MicroBatch, forward: _Forward, minibatch: Minibatch, updated: bool) -> _Loss:
        """Computes the micro-batch's part of its mini-batch's loss, with that of any auxiliary heads."""
        if updated and self.loss.ratio:
            micro_batch.add_log_ratios(forward.by_sequence)
        tokens = self._loss_inputs(micro_batch, forward, updated)
        per_token, clipped = policy_loss(self.loss, tokens)

        uses_tool = micro_batch.collect(lambda batch: batch.uses_tool, self.policy.device)
        total = summed_loss(self.loss, weigh_turn_kinds(self.loss, per_token, uses_tool, minibatch.counts), tokens)
        if self.methods.heads:
            total = total + self._head_loss(micro_batch, forward.scores, minibatch.counts)
        # FSDP averages gradients over the ranks, where the sum is wanted.
        total = total * (minibatch.ranks / minibatch.counts["all"])
        return _Loss(total=total, tokens=tokens, per_token=per_token, clipped=clipped)

    def _metrics(self, micro_batch: MicroBatch, loss: _Loss, version: int) -> dict[str, float]:
        """Returns the micro-batch's metrics as sums over its tokens. Those that `version` sampled are on-policy."""
        tokens = loss.tokens
        fresh = micro_batch.collect(lambda batch: batch.versions, self.policy.device) == version
        kl = token_kl(tokens.old, tokens.sampler)
        per_token = {
            "loss": loss.per_token,
            "entropy": tokens.entropy,
            "clipped": loss.clipped,
            "fresh_tokens": fresh,
            "fresh_kl": kl * fresh,
            "stale_kl": kl * ~fresh,
            "masked": importance_mask(self.loss, tokens),
        }
        sums = {name: values.sum().item() for name, values in per_token.items()}
        return sums | {"tokens": len(loss.per_token)}

    # The parts of the loss stage.

    def _loss_inputs(self, micro_batch: MicroBatch, forward: _Forward, updated: bool) -> Tokens:
        device, logprobs = self.policy.device, forward.scores.logprobs
        tokens = Tokens(
            logprobs=logprobs,
            entropy=forward.scores.entropy,
            old=micro_batch.collect(lambda batch: batch.old_logprobs, device) if updated else logprobs.detach(),
            sampler=micro_batch.collect(lambda batch: batch.sampler_logprobs, device),
            advantage=micro_batch.collect(lambda batch: batch.advantages, device),
            reference=micro_batch.collect(lambda batch: batch.reference_logprobs, device) if self.reference else None,
        )
        if self.loss.ratio:
            log_ratio, length = micro_batch.sequence_ratios(device)
            tokens = replace(tokens, sequence_log_ratio=log_ratio, sequence_length=length)
        if self.loss.top_tokens:
            sampled = micro_batch.collect(lambda batch: batch.action_ids, device)
            top = TopTokens(
                logprobs=forward.scores.others,
                sampler=micro_batch.collect(lambda batch: batch.top_logprobs, device),
                sampled=sampled[:, None] == micro_batch.collect(lambda batch: batch.top_ids, device),
            )
            tokens = replace(tokens, top=top)
        return tokens

    def _head_loss(self, micro_batch: MicroBatch, scores: Scores, counts: Counter[str]) -> Tensor:
        """Returns the heads' loss, scaled so that the policy's denominator leaves each one's mean per labelled turn."""
        heads = self.methods.heads
        kls = head_kls(heads, scores.heads, micro_batch.collect(lambda batch: batch.head_labels, self.policy.device))
        means = [heads[name].weight * kl.sum() / max(1, counts[f"head/{name}"]) for name, kl in kls]
        return torch.stack(means).sum() * counts["all"]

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

    def _score(self, sequences: Sequence[TokenSequence], sums: Counter[str]) -> list[Scores]:
        """Scores sequences without gradient, and adds the tokens that this computes to `sums`."""

        def counted(layout: Pass, temperature: float) -> Scores:
            sums["computed_tokens"] += len(layout.tokens) * (layout.sequences[0] is not FILLER)
            scores: Scores = self.policy(layout, temperature)
            return scores

        return score_sequences(self.policy, sequences, self.options.token_budget, self.temperature, counted)

    def _score_reference(self, batches: Sequence[GroupBatch]) -> None:
        """Gives each group the reference model's log-probabilities, if the loss has a KL term.

        The reference model chooses its own experts, so that the KL term sees a drift of the routers too.
        """
        if self.reference:
            sequences = [without_routes(sequence) for batch in batches for sequence in batch.sequences]
            budget = self.options.token_budget
            scores = iter(score_sequences(self.policy, sequences, budget, self.temperature, self.reference))
            for batch in batches:
                batch.reference_logprobs = [each.logprobs for each in islice(scores, len(batch.sequences))]

    def _assign_credit_ahead(self, first: list[GroupBatch], later: list[GroupBatch], sums: Counter[str]) -> None:
        """Assigns credit to the groups that cannot get it in their training pass, with an extra pass where needed.

        Credit and old log-probabilities come from the step's starting weights, which only the `first` mini-batch is
        trained with. A group that exceeds the budget needs its credit before its first pass, and needs scores for that
        only if it has probes or a method has a head.
        """
        large = [batch for batch in first if batch.size > self.options.token_budget]
        scored = [batch for batch in large if batch.probes or self.methods.heads] + later
        scores = iter(self._score([each for batch in scored for each in batch.sequences + batch.probes], sums))
        for batch in scored:
            batch.credit_from_scores(
                list(islice(scores, len(batch.sequences))), list(islice(scores, len(batch.probes)))
            )
        for batch in large:
            if batch.credit is None:
                batch.credit_from_scores([], [])

    def _split_into_minibatches(self, batches: Sequence[GroupBatch], groups: Sequence[Group]) -> list[list[GroupBatch]]:
        """Returns this rank's part of each mini-batch. Dropped and failed `groups` keep their places in the split."""
        count = self.options.minibatches
        minibatch_of = assign_minibatches(list(chain(*gather([group.id for group in groups]))), count)
        return [[batch for batch in batches if minibatch_of[batch.group.id] == index] for index in range(count)]

    def _score_split_sequences(self, minibatch: Minibatch, sums: Counter[str]) -> None:
        """Computes GSPO's ratio for each episode or turn that may span micro-batches, since the first one needs it."""
        members = [member for each in minibatch.micro_batches if each.visit for member in each.members]
        incomplete = {batch: set(batch.ratios.incomplete()) for batch in {member.batch for member in members}}
        split = (member for member in members if not member.is_whole or member.sequence in incomplete[member.batch])
        parts = dict.fromkeys(member[:2] for member in split)
        scores = self._score([batch.sequences[index] for batch, index in parts], sums)
        MicroBatch([Member(*part) for part in parts]).add_log_ratios(scores)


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
