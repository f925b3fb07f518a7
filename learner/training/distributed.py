"""What the learner's ranks tell each other beside tensors. A process outside any process group is its only peer."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
