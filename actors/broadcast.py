"""Sends weights from learner rank 0 to every replica: over NCCL between GPUs, and over gloo otherwise."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C._distributed_c10d import BroadcastOptions, FileStore, ProcessGroupGloo, Store

BUCKET_BYTES = 2**24
ALONE_BYTES = 2**18
"""A weight of this size is a bucket by itself, since copying it into a shared one costs more than a broadcast."""
CHECKSUMS = 2**32

Manifest = list[tuple[str, tuple[int, ...]]]
"""The name and shape of each weight, in the order of sending."""
Transport = Literal["gloo", "nccl", "vllm"]
"""A `Channel` through the host's memory, one between GPUs, or vLLM's own NCCL engine."""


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
    """The sum of the weights' bit patterns. Fusing, sharding, reordering or padding them with zeros keeps it."""
    bits = {2: torch.int16, 4: torch.int32}
    # In pieces, because the sum makes a copy of 16-bit values.
    pieces = (piece for weight in weights for piece in weight.detach().flatten().split(2**24))
    return int(sum(piece.view(bits[piece.element_size()]).sum(dtype=torch.int32) for piece in pieces)) % CHECKSUMS


class Channel:
    """A process group of its own, in which the learner is rank 0."""

    def __init__(self, rendezvous: Rendezvous, rank: int, transport: Transport, dtype: torch.dtype) -> None:
        self._device, self._dtype = "cpu" if transport == "gloo" else "cuda", dtype
        store, timeout = rendezvous.store(), timedelta(seconds=rendezvous.deadline)
        if transport == "gloo":
            self._group: Any = ProcessGroupGloo(store, rank, rendezvous.size, timeout)
        else:
            from torch._C._distributed_c10d import ProcessGroupNCCL  # Only in builds for GPUs.

            options = ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = ProcessGroupNCCL(store, rank, rendezvous.size, options)

    def send(self, manifest: Manifest, weights: Iterator[tuple[str, Tensor]]) -> int:
        """Returns the checksum of what was sent."""
        total, waiting = 0, {}
        for members in self._buckets(manifest):
            while members[-1][0] not in waiting:
                name, weight = next(weights)
                waiting[name] = weight.detach().to(self._device, self._dtype).flatten()
            flat = [waiting.pop(name) for name, _ in members]
            bucket = flat[0] if len(flat) == 1 else torch.cat(flat)
            sending = self.broadcast(bucket)
            total += checksum([bucket])
            sending.wait()
        return total % CHECKSUMS

    def receive(self, manifest: Manifest, places: Mapping[str, Tensor] | None = None) -> Iterator[tuple[str, Tensor]]:
        """A weight that travels alone arrives straight in its tensor among `places`, if it has one there."""
        for members in self._buckets(manifest):
            sizes = [math.prod(shape) for _, shape in members]
            place = places[members[0][0]] if places and len(members) == 1 else None
            if place is None or place.device.type != self._device:
                place = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
            self.broadcast(place.view(-1)).wait()
            for (name, shape), flat in zip(members, place.view(-1).split(sizes), strict=True):
                yield name, flat.view(shape)

    def broadcast(self, bucket: Tensor) -> Any:
        options = BroadcastOptions()
        options.rootRank = 0
        return self._group.broadcast([bucket], options)

    def _buckets(self, manifest: Manifest) -> Iterator[Manifest]:
        small: Manifest = []
        filled = 0
        for name, shape in manifest:
            size = math.prod(shape) * self._dtype.itemsize
            if size >= ALONE_BYTES:
                yield [(name, shape)]
                continue
            small.append((name, shape))
            filled += size
            if filled >= BUCKET_BYTES:
                yield small
                small, filled = [], 0
        if small:
            yield small
