"""The auxiliary heads that credit methods declare. They are trained and checkpointed, and no replica gets them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from counterturn.credit.core.protocol import Head


class Heads(nn.Module):
    def __init__(self, heads: Mapping[str, Head], width: int) -> None:
        super().__init__()
        self.declared = dict(heads)
        # From zero, each slot's first guess is even, and the same on every rank.
        self.weights = nn.ParameterList(torch.zeros(sum(head.classes), width + 1) for head in heads.values())

    def forward(self, hidden: Tensor) -> Tensor:
        """[tokens, classes of every slot of every head]"""
        logits = [nn.functional.linear(hidden.float(), own[:, 1:].float(), own[:, 0].float()) for own in self.weights]
        return torch.cat(logits, 1)


def head_kls(heads: Mapping[str, Head], logits: Tensor, labels: Tensor) -> Iterator[tuple[str, Tensor]]:
    """For each head and row: the KL from the labels, averaged over the slots that have one."""
    slots = iter(
        zip(logits.split_with_sizes([n for own in heads.values() for n in own.classes], 1), labels.T, strict=True)
    )
    for name, head in heads.items():
        own = [next(slots) for _ in head.classes]
        total = sum(nn.functional.cross_entropy(*slot, ignore_index=-1, reduction="none") for slot in own)
        known = torch.stack([label >= 0 for _, label in own]).sum(0)
        yield name, total / known.clamp(min=1)
