"""Exchanges Python values among the learner's ranks. A process outside any process group is the only rank."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def current_rank() -> int:
    """Returns the rank of this process."""
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: T) -> list[T]:
    """Returns every rank's value, in rank order. Every rank must call it."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
