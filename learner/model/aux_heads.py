"""Holds the auxiliary heads that credit methods declare. They are trained and saved, and no replica gets them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from counterturn.credit.core.protocol import Head


class Heads(nn.Module):
    """One linear layer on the last hidden state for each declared head. Column 0 of each weight is the bias."""

    def __init__(self, heads: Mapping[str, Head], width: int) -> None:
        super().__init__()
        self.declared = dict(heads)
        # With weights of zero, each slot starts from a uniform distribution, which is the same on every rank.
        self.weights = nn.ParameterList(torch.zeros(sum(head.classes), width + 1) for head in heads.values())

    def forward(self, hidden: Tensor) -> Tensor:
        """Maps `hidden` [tokens, width] to logits [tokens, classes of every slot of every head]."""
        logits = [
            nn.functional.linear(hidden.float(), weight[:, 1:].float(), weight[:, 0].float()) for weight in self.weights
        ]
        return torch.cat(logits, 1)


def head_kls(heads: Mapping[str, Head], logits: Tensor, labels: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields each head's name and its KL from the labels, [rows], averaged over the slots that have a label.

    `logits` is [rows, classes of every slot of every head]. `labels` is [rows, slots], with -1 where there is none.
    """
    slots = iter(
        zip(logits.split_with_sizes([n for head in heads.values() for n in head.classes], 1), labels.T, strict=True)
    )
    for name, head in heads.items():
        head_slots = [next(slots) for _ in head.classes]
        total = sum(nn.functional.cross_entropy(*slot, ignore_index=-1, reduction="none") for slot in head_slots)
        known = torch.stack([label >= 0 for _, label in head_slots]).sum(0)
        yield name, total / known.clamp(min=1)
