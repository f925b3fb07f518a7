"""Packs the groups of one optimiser update into micro-batches, on a schedule that all ranks share."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from counterturn.learner.model.flat import split_flat
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.group_batch import GroupBatch, PerToken
from counterturn.learner.tree.prefix_tree import TokenSequence, split


@dataclass(frozen=True)
class MicroBatch:
    """The token sequences of one forward pass. A rank with less work than the others gets empty ones."""

    members: Sequence[tuple[GroupBatch, int]] = ()
    """Each sequence, as its group and its index there."""

    @property
    def sequences(self) -> list[TokenSequence]:
        """The members' token sequences, in order."""
        return [batch.sequences[index] for batch, index in self.members]

    @property
    def without_credit(self) -> list[GroupBatch]:
        """The groups that have no credit yet. All the sequences of such a group are in this micro-batch."""
        return list(dict.fromkeys(batch for batch, _ in self.members if batch.credit is None))

    def collect(self, values: Callable[[GroupBatch], PerToken], device: torch.device) -> Tensor:
        """Concatenates one of the groups' per-token values over the members, to [action tokens, ...]."""
        return torch.cat([values(batch)[index] for batch, index in self.members]).to(device)

    def add_log_ratios(self, scores: Sequence[Scores]) -> None:
        """Adds each member's log-ratios, from its scores under the current weights, to its group's `ratios`."""
        for (batch, index), current in zip(self.members, scores, strict=True):
            batch.ratios.add(index, current.logprobs - batch.old_logprobs[index])

    def sequence_ratios(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns, as [action tokens], the mean log-ratio and the length of each token's episode or turn."""
        log_ratios, lengths = zip(*(batch.ratios.of(index) for batch, index in self.members), strict=True)
        return torch.cat(log_ratios).to(device), torch.cat(lengths).to(device)


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """This rank's part of one optimiser update.

    Each forward and backward pass is a collective under FSDP, so all ranks have the same number of micro-batches, and
    agree on every other field.
    """

    micro_batches: list[MicroBatch]
    counts: Counter[str]
    """The denominators of the losses: the sum of `GroupBatch.counts` over all ranks."""
    probing: bool
    """Whether any rank has probes left to score. Then every rank runs a probe pass for each micro-batch."""
    ranks: int

    @classmethod
    def pack(cls, batches: Sequence[GroupBatch], budget: int) -> "Minibatch":
        """Packs this rank's groups into micro-batches of at most `budget` tree tokens. Every rank must call it."""
        micro_batches = list(_micro_batches(batches, budget))
        counts = sum((batch.counts for batch in batches), Counter[str]())
        probing = any(batch.probes and batch.credit is None for batch in batches)
        all_lengths, all_counts, all_probing = zip(*gather((len(micro_batches), counts, probing)), strict=True)
        return cls(
            micro_batches=micro_batches + [MicroBatch()] * (max(all_lengths) - len(micro_batches)),
            counts=sum(all_counts, Counter[str]()),
            probing=any(all_probing),
            ranks=len(all_lengths),
        )


def _micro_batches(batches: Sequence[GroupBatch], budget: int) -> Iterator[MicroBatch]:
    """Keeps each group whole if it fits the budget, and otherwise splits its prefix tree into subtrees."""
    members: list[tuple[GroupBatch, int]] = []
    room = budget
    for batch in batches:
        if batch.size > budget:
            subtrees = (split_flat if batch.flat else split)(batch.sequences, budget)
            yield from (MicroBatch([(batch, index) for index in subtree]) for subtree in subtrees)
            continue
        if batch.size > room:
            yield MicroBatch(members)
            members, room = [], budget
        members += [(batch, index) for index in range(len(batch.sequences))]
        room -= batch.size
    if members:
        yield MicroBatch(members)
