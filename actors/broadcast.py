"""Sends weights from learner rank 0 to every replica, in buckets: over NCCL on GPUs and gloo on CPUs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import BroadcastOptions, FileStore, ProcessGroupGloo, Store

BUCKET_BYTES = 2**28

Manifest = list[tuple[str, tuple[int, ...]]]
"""The name and shape of each weight, in the order of sending."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the members of a process group find each other.

    It is a file, because torch's TCP store asks the name server about every address that it connects to, loopback too.
    """

    path: str
    """New for each group, in a folder that all members see."""
    size: int
    deadline: float
    """Seconds that a member waits for the others."""

    def store(self) -> Store:
        store = FileStore(self.path, self.size)
        store.set_timeout(timedelta(seconds=self.deadline))
        return store


def checksum(weights: Iterable[Tensor]) -> int:
    """The sum of the weights' bit patterns. Fusing, reordering or padding them with zeros does not change it."""
    bits = {2: torch.int16, 4: torch.int32}
    # In pieces, because the sum makes a copy in int64.
    pieces = (piece for weight in weights for piece in weight.detach().flatten().split(2**20))
    return int(sum(piece.view(bits[piece.element_size()]).sum(dtype=torch.int64) for piece in pieces))


class Channel:
    """A process group of its own, in which the learner is rank 0."""

    def __init__(self, rendezvous: Rendezvous, rank: int, device: str, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        store, timeout = rendezvous.store(), timedelta(seconds=rendezvous.deadline)
        if device == "cuda":
            from torch._C._distributed_c10d import ProcessGroupNCCL  # Only in builds for GPUs.

            options = ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group: Any = ProcessGroupNCCL(store, rank, rendezvous.size, options)
        else:
            self._group = ProcessGroupGloo(store, rank, rendezvous.size, timeout)

    def send(self, manifest: Manifest, weights: Iterator[tuple[str, Tensor]]) -> int:
        """Returns the checksum of what was sent."""
        total = 0
        for bucket, views in self._buckets(manifest):
            for _, view in views:
                view.copy_(next(weights)[1])
            self._broadcast(bucket)
            total += checksum([bucket])
        return total

    def receive(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        for bucket, views in self._buckets(manifest):
            self._broadcast(bucket)
            yield from views

    def _broadcast(self, bucket: Tensor) -> None:
        options = BroadcastOptions()
        options.rootRank = 0
        self._group.broadcast([bucket], options).wait()

    def _buckets(self, manifest: Manifest) -> Iterator[tuple[Tensor, list[tuple[str, Tensor]]]]:
        """An empty flat tensor for each run of weights that fits `BUCKET_BYTES`, and each weight's place in it."""
        runs: list[Manifest] = []
        room = 0
        for name, shape in manifest:
            size = math.prod(shape) * self._dtype.itemsize
            if size > room:
                runs.append([])
                room = BUCKET_BYTES
            runs[-1].append((name, shape))
            room -= size
        for run in runs:
            sizes = [math.prod(shape) for _, shape in run]
            bucket = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
            yield (
                bucket,
                [(name, flat.view(shape)) for (name, shape), flat in zip(run, bucket.split(sizes), strict=True)],
            )
