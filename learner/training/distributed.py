"""Joins the learner's ranks, and exchanges Python values among them. A process outside a group is the only rank."""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

T = TypeVar("T")


def join_ranks(store: Store, rank: int, size: int, device: str, seconds: float) -> None:
    """Joins the learner's process group: NCCL between GPUs, and gloo otherwise. A collective may take `seconds`."""
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds))


def rank_count() -> int:
    """Returns the number of ranks."""
    return dist.get_world_size() if dist.is_initialized() else 1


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
