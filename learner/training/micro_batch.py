"""Packs the groups of one optimiser update into micro-batches, on a schedule that all ranks share."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from counterturn.learner.losses.action_tokens import PerToken
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.distributed import current_rank, gather
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.logprobs import visits_for
from counterturn.learner.training.pass_order import Move, shared_order
from counterturn.learner.tree.walk import Visit


class Member(NamedTuple):
    """The scored tokens that one micro-batch has of one of a group's `trained` sequences."""

    batch: GroupBatch
    sequence: int
    span: slice = slice(None)

    @property
    def is_observed(self) -> bool:
        """Whether they are the tokens of observations, and not of actions."""
        return self.sequence >= len(self.batch.sequences)

    @property
    def is_whole(self) -> bool:
        """Whether these are all of the sequence's scored tokens."""
        scored = self.batch.trained[self.sequence].scored
        return len(scored[self.span]) == len(scored)


@dataclass(frozen=True)
class MicroBatch:
    """The work of one forward and one backward pass. A rank with less work than the others gets empty ones."""

    members: Sequence[Member] = ()
    visit: tuple[GroupBatch, Visit] | None = None
    """Its group and its place in that group's walk, if the group exceeds the budget. Otherwise it has whole groups."""

    @property
    def without_credit(self) -> list[GroupBatch]:
        """The groups that have no credit yet. All the sequences of such a group are in this micro-batch."""
        return list(dict.fromkeys(member.batch for member in self.members if member.batch.credit is None))

    def collect(self, values: Callable[[GroupBatch], PerToken], device: torch.device) -> Tensor:
        """Concatenates one of the groups' per-token values over the members, to [action tokens, ...]."""
        return torch.cat([values(batch)[index][span] for batch, index, span in self.members]).to(device)

    def add_log_ratios(self, scores: Sequence[Scores]) -> None:
        """Adds each whole member's log-ratios, from its scores under the current weights, to its group's `ratios`."""
        for member, current in zip(self.members, scores, strict=True):
            if member.is_whole:
                member.batch.ratios.add(member.sequence, current.logprobs - member.batch.old_logprobs[member.sequence])

    def sequence_ratios(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns, as [action tokens], the mean log-ratio and the length of each token's episode or turn."""
        parts = ([values[span] for values in batch.ratios.of(index)] for batch, index, span in self.members)
        log_ratios, lengths = zip(*parts, strict=True)
        return torch.cat(log_ratios).to(device), torch.cat(lengths).to(device)


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """This rank's part of one optimiser update. All ranks agree on `counts`, `probing` and `ranks`."""

    micro_batches: list[MicroBatch]
    moves: list[Move]
    """The order of the micro-batches' forward and backward passes, and of those that only join other ranks'."""
    counts: Counter[str]
    """The denominators of the losses: the sum of `GroupBatch.counts` over all ranks."""
    probing: bool
    """Whether any rank has probes left to score. Then every rank runs a probe pass after each forward pass."""
    ranks: int

    @classmethod
    def pack(cls, policy: Policy, batches: Sequence[GroupBatch], budget: int) -> "Minibatch":
        """Packs this rank's groups into micro-batches of at most `budget` tree tokens. Every rank must call it."""
        micro_batches = list(_micro_batches(policy, batches, budget))
        still_open = [each.visit[1].still_open if each.visit else 0 for each in micro_batches]
        counts = sum((batch.counts for batch in batches), Counter[str]())
        probing = any(batch.probes and batch.credit is None for batch in batches)
        all_open, all_counts, all_probing = zip(*gather((still_open, counts, probing)), strict=True)
        rank = current_rank()
        if policy.context_group and policy.context_group.rank:  # Its passes are its leader's, and so is their order.
            rank -= policy.context_group.rank
            micro_batches = [MicroBatch()] * len(all_open[rank])
        return cls(
            micro_batches=micro_batches,
            moves=shared_order(all_open)[rank],
            counts=sum(all_counts, Counter[str]()),
            probing=any(all_probing),
            ranks=len(all_open),
        )


def _micro_batches(policy: Policy, batches: Sequence[GroupBatch], budget: int) -> Iterator[MicroBatch]:
    """Keeps each group whole if it fits the budget, and otherwise walks its prefix tree."""
    members: list[Member] = []
    room = limit = min(budget, policy.packing_limit)
    for batch in batches:
        if batch.size > budget:
            for visit in visits_for(policy, batch.trained, budget, training=True):
                yield MicroBatch([Member(batch, *span) for span in visit.spans], (batch, visit))
            continue
        if members and batch.size > room:
            yield MicroBatch(members)
            members, room = [], limit
        members += [Member(batch, index) for index in range(len(batch.trained))]
        room -= batch.size
    if members:
        yield MicroBatch(members)
