"""Stores large weight matrices column by column, in which order a CPU multiplies a few rows by them faster."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

LEAST_ELEMENTS = 2**16
"""A smaller matrix stays in the processor's cache, where its order makes no difference."""


def large_matrices(model: Any) -> list[Tensor]:
    """Returns the weights of the linear layers that gain from `store_by_column`."""
    weights = (module.weight for module in model.modules() if type(module) is nn.Linear)
    return [each for each in weights if each.is_cpu and each.dtype == torch.float32 and each.numel() >= LEAST_ELEMENTS]


def store_by_column(weights: Iterable[Tensor]) -> None:
    """Reorders each matrix's memory, unless that is done. Its shape and its values stay, and no copy is kept."""
    for weight in weights:
        weight.data = weight.data.mT.contiguous().mT


def ready_to_overwrite(weights: Iterable[Tensor]) -> None:
    """Makes each weight contiguous again at no cost, which scrambles its values if it was stored by column."""
    for weight in weights:
        if not weight.is_contiguous():
            weight.data = weight.data.mT.view(weight.shape)
