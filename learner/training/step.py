"""A training step: probes, credit, loss and update, on a schedule that all ranks share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor

from counterturn.credit.combine import CreditPipeline, is_scored
from counterturn.credit.core.protocol import Credit
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.losses.policy import LossOptions, Tokens, Top, token_kl
from counterturn.learner.model.aux_heads import head_kls
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy, PolicyOptions
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.lesson import Lesson
from counterturn.learner.training.logprobs import by_text, score_texts
from counterturn.learner.training.optimizer import NotFinite, Optimizer, OptimizerOptions
from counterturn.learner.tree.passes import FILLER, TrainPass
from counterturn.learner.tree.prefix_tree import split


@dataclass(frozen=True, kw_only=True)
class LearnerOptions(PolicyOptions, OptimizerOptions):
    tiny_lr: float | None = field(default=None, compare=False)
    """Where `lr` is not set: the rate for a model of width 256 or less. A wider one gets [a lower one](recipes.md)."""
    minibatches: int = 1
    """Optimiser updates in a step. Above 1, the step makes a separate scoring pass first."""
    token_budget: int = 8192
    """Tree tokens in a micro-batch. It sets the memory, and not the gradient. One longer episode runs alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("learner")
        for key in ("minibatches", "token_budget"):
            require(getattr(self, key) >= 1, f"learner.{key} must be at least 1.")


MicroBatch = list[tuple[Lesson, int]]
"""Texts, each as its group and its index there."""


@dataclass
class StepResult:
    credits: dict[int, Credit]
    """For this rank's groups that had an episode to score, by group id."""
    sums: Counter[str] = field(default_factory=Counter)
    """Over this rank's tokens and turns."""
    grad_norm: float = 0.0
    skipped_updates: int = 0
    """Whose gradient was not finite. It is the same on every rank."""


class Learner:
    def __init__(
        self,
        policy: Policy,
        chat: Chat,
        methods: CreditPipeline,
        options: LearnerOptions,
        loss: LossOptions,
        temperature: float = 1.0,
        reference: Callable[[TrainPass, float], Scores] | None = None,
    ) -> None:
        self.policy, self.chat, self.methods, self.options = policy, chat, methods, options
        self.loss, self.temperature, self.reference = loss, temperature, reference
        self.optimizer = Optimizer(policy, options)

    def step(self, groups: Sequence[Group], step: int, steps: int) -> StepResult:
        """Trains on this rank's groups, which may be none. Every rank must call it."""
        budget, count = self.options.token_budget, self.options.minibatches
        works = [
            Lesson(group, self.chat, self.methods, self.loss, step - 1, self.policy.recurrent)
            for group in groups
            if any(map(is_scored, group.episodes))
        ]
        self._show_batch(works)
        # A group that fits a micro-batch, under weights that have not moved, gets its credit inside its training pass.
        self._score_first([work for work in works if work.size > budget or count > 1])

        outcome = StepResult({})
        norms: list[float] = []
        for minibatch in range(count):
            own = [work for work in works if work.group.id % count == minibatch]
            batches, moved = list(_micro_batches(own, budget)), bool(norms)
            if self.loss.ratio and moved:
                self._score_joined([work for work in own if work.size > budget])
            mine = sum((work.counts for work in own), Counter[str]())
            ranks = gather((len(batches), mine, any(work.probes and not work.start for work in own)))
            calls, each, probing = zip(*ranks, strict=True)
            counts = sum(each, Counter[str]())
            for batch in batches + [[]] * (max(calls) - len(batches)):
                # FSDP averages gradients over the ranks, where the sum is wanted.
                (self._loss(batch, any(probing), moved, counts, outcome.sums) * (len(ranks) / counts["all"])).backward()
            try:
                norms += [self.optimizer.step(step, steps)] if counts["all"] else []
            except NotFinite:
                outcome.skipped_updates += 1

        self.methods.advance(step, gather(self.methods.statistics))
        outcome.credits = {work.group.id: work.credit for work in works if work.credit}
        outcome.grad_norm = sum(norms) / max(1, len(norms))
        return outcome

    def zero_advantage_groups(self, groups: Sequence[Group]) -> list[int]:
        """The ids of those whose final advantages are all zero. Every rank must call it."""
        works = [GroupBatch(group, self.chat, self.methods) for group in groups if any(map(is_scored, group.episodes))]
        self._show_batch(works)
        asked = [work.texts + work.probes if work.probes else [] for work in works]
        scores = iter(score_texts(self.policy, [text for own in asked for text in own], self.options.token_budget))
        found = []
        for work, texts in zip(works, asked, strict=True):
            own = [next(scores).untempered for _ in texts]
            if not work.assign_credit(own[: len(work.texts)], own[len(work.texts) :]).advantage.any():
                found.append(work.group.id)
        return found

    def _show_batch(self, works: Sequence[GroupBatch]) -> None:
        self.methods.on_batch(gather(self.methods.measure(work.group for work in works)))

    def _score_first(self, works: list[Lesson]) -> None:
        texts = [text for work in works for text in work.texts + work.probes]
        scores = iter(score_texts(self.policy, texts, self.options.token_budget, self.temperature))
        for work in works:
            work.take_scores(list(islice(scores, len(work.texts))), list(islice(scores, len(work.probes))))

    def _score_joined(self, works: list[Lesson]) -> None:
        """A sequence that may span micro-batches needs its whole ratio before the first of them."""
        joined = [(work, index) for work in works for index in work.sequences.joined()]
        texts = [work.texts[index] for work, index in joined]
        _add_log_ratios(joined, score_texts(self.policy, texts, self.options.token_budget, self.temperature))

    def _loss(self, batch: MicroBatch, probing: bool, moved: bool, counts: Counter[str], sums: Counter[str]) -> Tensor:
        """The summed loss of a micro-batch. An empty one makes the same calls, and has a gradient of zero."""
        waiting = list(dict.fromkeys(work for work, _ in batch if not work.start))
        texts = [work.texts[index] for work, index in batch] or [FILLER]
        with torch.no_grad():
            reference = self.reference(TrainPass(texts), self.temperature).logprobs if self.reference else None

        trunk = TrainPass(texts, [probe for work in waiting for probe in work.probes])
        likeliest = self._on_device((work.top_ids[i],) for work, i in batch) if self.loss.top_tokens else []
        scores: Scores = self.policy(trunk, self.temperature, *likeliest)
        probes = trunk.take_probes() or TrainPass([FILLER])
        with torch.no_grad():
            answers = iter(by_text(self.policy(probes), probes.lengths) if probing else ())
        if not batch:
            return (scores.logprobs.sum() + scores.heads.sum()) * 0

        own = dict(zip(batch, by_text(scores, trunk.lengths), strict=True))
        for work in waiting:
            work.take_scores([own[work, i] for i in range(len(work.texts))], list(islice(answers, len(work.probes))))
        columns = ((work.start[i].logprobs, work.sampler[i], work.advantage[i], work.lag[i]) for work, i in batch)
        old, sampler, advantage, lag = self._on_device(columns)
        tokens = Tokens(
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            old=old,
            sampler=sampler,
            advantage=advantage,
            reference=reference,
        )
        if self.loss.ratio:
            if moved:  # Until then every ratio is 1, and rounding between two passes must not reach so narrow a clip.
                _add_log_ratios(batch, list(own.values()))
            log_ratio, length = self._on_device(work.sequences.of(i) for work, i in batch)
            tokens = replace(tokens, sequence_log_ratio=log_ratio, sequence_length=length)
        if likeliest:
            sampled = torch.from_numpy(trunk.targets[trunk.inverse, None]).to(self.policy.device) == likeliest[0]
            (told,) = self._on_device((work.top_logprobs[i],) for work, i in batch)
            tokens = replace(tokens, top=Top(logprobs=scores.others, sampler=told, sampled=sampled))
        loss, clipped = self.loss(tokens)

        kl, fresh = token_kl(old, sampler), lag == 0
        totals = {"loss": loss, "entropy": scores.entropy, "clipped": clipped, "fresh_tokens": fresh}
        totals |= {"fresh_kl": kl * fresh, "stale_kl": kl * ~fresh, "masked": self.loss.masked(tokens)}
        sums.update({name: values.sum().item() for name, values in totals.items()})
        sums.update(tokens=len(loss), tree_tokens=len(trunk.tokens))
        (of_tool,) = self._on_device((work.of_tool[i],) for work, i in batch)
        numerator = self.loss.numerator(self.loss.weighted(loss, of_tool, counts), tokens)
        return numerator + self._head_loss(batch, scores, counts) if self.methods.heads else numerator

    def _head_loss(self, batch: MicroBatch, scores: Scores, counts: Counter[str]) -> Tensor:
        """Scaled so that the policy's divisor leaves each head's mean over its labelled turns."""
        heads, (labels,) = self.methods.heads, self._on_device((work.labels[i],) for work, i in batch)
        kls = head_kls(heads, scores.heads, labels)
        means = [heads[name].weight * kl.sum() / max(1, counts[f"head/{name}"]) for name, kl in kls]
        return torch.stack(means).sum() * counts["all"]

    def _on_device(self, texts: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
        """Joins each column of values per token over the texts."""
        return [torch.cat(column).to(self.policy.device) for column in zip(*texts, strict=True)]


def _add_log_ratios(texts: MicroBatch, scores: list[Scores]) -> None:
    for (work, index), now in zip(texts, scores, strict=True):
        work.sequences.add(index, now.logprobs - work.start[index].logprobs)


def _micro_batches(works: Sequence[Lesson], budget: int) -> Iterator[MicroBatch]:
    batch: MicroBatch = []
    room = budget
    for work in works:
        if work.size > budget:
            yield from ([(work, index) for index in subtree] for subtree in split(work.texts, budget))
            continue
        if work.size > room:
            yield batch
            batch, room = [], budget
        batch += [(work, index) for index in range(len(work.texts))]
        room -= work.size
    if batch:
        yield batch
