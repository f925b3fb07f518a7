"""Holds the auxiliary heads that credit methods declare. They are trained and saved, and no replica gets them."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor, nn

from counterturn.credit.core.records import Head, ValueHead


class Heads(nn.Module):
    """One linear layer on the last hidden state for each declared head. Column 0 of each weight is the bias."""

    def __init__(self, heads: Mapping[str, Head], width: int) -> None:
        super().__init__()
        self.declared = dict(heads)
        # With weights of zero, each slot starts from a uniform distribution, which is the same on every rank.
        self.weights = nn.ParameterList(torch.zeros(sum(head.classes), width + 1) for head in heads.values())

    def forward(self, hidden: Tensor) -> Tensor:
        """Maps `hidden` [tokens, width] to logits [tokens, classes of every slot of every head]."""
        outputs = []
        for head, weight in zip(self.declared.values(), self.weights, strict=True):
            inputs, weights = hidden.float(), weight.float()
            if isinstance(head, ValueHead):
                # Adam moves each weight by about the learning rate, and so the mean over the width by no more.
                inputs, weights = nn.functional.layer_norm(inputs.detach(), inputs.shape[1:]), weights / inputs.shape[1]
            outputs.append(nn.functional.linear(inputs, weights[:, 1:], weights[:, 0]))
        return torch.cat(outputs, 1)


def head_losses(heads: Mapping[str, Head], logits: Tensor, labels: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields each head's name and its loss [rows], which is 0 in a row without a label.

    The loss is the KL from the labels, averaged over the slots that have one, or half of a value's squared error.
    `logits` is [rows, classes of every slot of every head]. `labels` is [rows, slots], with NaN where there is none.
    """
    slots = iter(zip(_by_slot(heads, logits), labels.T, strict=True))
    for name, head in heads.items():
        losses, known = [], []
        for outputs, label in islice(slots, len(head.classes)):
            known.append(~label.isnan())
            if isinstance(head, ValueHead):
                losses.append((outputs[:, 0] - label.nan_to_num()).square() / 2)
            else:
                losses.append(nn.functional.cross_entropy(outputs, label.nan_to_num().long(), reduction="none"))
        yield name, (torch.stack(losses) * torch.stack(known)).sum(0) / torch.stack(known).sum(0).clamp(min=1)


def head_readings(heads: Mapping[str, Head], logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Returns what each head's method is told, as [rows]: a value head's values, and any other head's loss."""
    readings = dict(head_losses(heads, logits, labels))
    outputs = logits.split_with_sizes([sum(head.classes) for head in heads.values()], 1)
    values = zip(heads.items(), outputs, strict=True)
    return readings | {name: value[:, 0] for (name, head), value in values if isinstance(head, ValueHead)}


def _by_slot(heads: Mapping[str, Head], logits: Tensor) -> tuple[Tensor, ...]:
    return logits.split_with_sizes([classes for head in heads.values() for classes in head.classes], 1)
