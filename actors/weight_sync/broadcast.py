"""Sends weights from learner rank 0 to every replica: over NCCL between GPUs, and over gloo otherwise."""

import math
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import BroadcastOptions, ProcessGroupGloo, Store

from counterturn.envs.core.errors import require

BUCKET_BYTES = 2**24
ALONE_BYTES = 2**18
"""A weight of this size is a bucket by itself, since copying it into a shared one costs more than a broadcast."""
IN_FLIGHT_BYTES = 2**25
"""Once more than so many bytes are in flight, the next bucket waits for the oldest."""
CHECKSUMS = 2**32
"""The modulus of a checksum."""

Manifest = list[tuple[str, tuple[int, ...]]]
"""The name and shape of each weight, in the order of sending."""
Transport = Literal["gloo", "nccl", "vllm"]
"""`gloo` is a `Channel` through host memory, `nccl` is one between GPUs, and `vllm` is vLLM's own NCCL engine."""


@dataclass(frozen=True)
class Rendezvous:
    """Says where the members of a process group find each other, and how long they wait.

    It is a file, because torch's TCP store asks the name server about every address that it connects to, loopback too.
    """

    path: str
    """It is new for each group, and in a folder that all members see."""
    size: int
    deadline: float
    """Seconds that a member waits for the others in a collective."""
    meeting: float = 60
    """Seconds that it waits for them to join, which is what a death at that moment costs."""

    def store(self) -> Store:
        """Opens the file store, or raises an `InputError` if this node does not see its folder."""
        require(
            Path(self.path).parent.is_dir(),
            f"The node {socket.gethostname()} does not see {Path(self.path).parent}. "
            "On a cluster, --out must be on a file system that every node mounts at the same path.",
        )
        store = FileStore(self.path, self.size)
        store.set_timeout(timedelta(seconds=self.meeting))
        return store


def checksum(weights: Iterable[Tensor]) -> int:
    """Returns the sum of the weights' bit patterns, which fusing, sharding, reordering and zero padding all keep."""
    bits = {2: torch.int16, 4: torch.int32}
    # In pieces, because the sum makes a copy of 16-bit values.
    pieces = (piece for weight in weights for piece in weight.detach().flatten().split(2**24))
    patterns = (piece.view(bits[piece.element_size()]) for piece in pieces)
    # numpy stays on one thread, where torch's others would compete with the broadcast's.
    sums = (part.sum(dtype=torch.int32) if part.is_cuda else part.numpy().sum(dtype=np.int32) for part in patterns)
    return sum(map(int, sums)) % CHECKSUMS


class Channel:
    """One member's end of the process group for weight sync, in which the learner is rank 0.

    The group is apart from the learner's own, so that replicas can come and go.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int, transport: Transport, dtype: torch.dtype) -> None:
        self._device = "cpu" if transport == "gloo" else "cuda"
        self._dtype = dtype
        store = rendezvous.store()
        self._timeout = timedelta(seconds=rendezvous.deadline)
        if transport == "gloo":
            self._group: Any = ProcessGroupGloo(store, rank, rendezvous.size, timedelta(seconds=rendezvous.meeting))
        else:
            from torch.distributed.distributed_c10d import ProcessGroupNCCL  # Only in builds for GPUs.

            options = ProcessGroupNCCL.Options()
            # Only `new_group` sets this publicly, and it cannot make a group with processes outside the default one.
            options._timeout = self._timeout
            self._group = ProcessGroupNCCL(store, rank, rendezvous.size, options)

    def send(self, manifest: Manifest, weights: Iterator[tuple[str, Tensor]]) -> int:
        """Broadcasts the weights in buckets, and returns the checksum of what was sent."""
        waiting: dict[str, Tensor] = {}

        def filled(members: Manifest) -> Tensor:
            while members[-1][0] not in waiting:
                name, weight = next(weights)
                waiting[name] = weight.detach().to(self._device, self._dtype).flatten()
            flat = [waiting.pop(name) for name, _ in members]
            return flat[0] if len(flat) == 1 else torch.cat(flat)

        return checksum(bucket for _, bucket in self._stream(manifest, filled))

    def receive(self, manifest: Manifest, places: Mapping[str, Tensor] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields each weight with its name. One that fills a bucket alone is written into its tensor in `places`."""

        def empty(members: Manifest) -> Tensor:
            place = places[members[0][0]] if places and len(members) == 1 else None
            if place is not None and place.device.type == self._device:
                return place.view(-1)
            return torch.empty(sum(math.prod(shape) for _, shape in members), dtype=self._dtype, device=self._device)

        for members, bucket in self._stream(manifest, empty):
            sizes = [math.prod(shape) for _, shape in members]
            for (name, shape), flat in zip(members, bucket.split(sizes), strict=True):
                yield name, flat.view(shape)

    def close(self) -> None:
        """Drops the group, which closes its connections and so frees the members that wait for this one."""
        self._group = None

    def broadcast(self, bucket: Tensor) -> Any:
        """Starts to broadcast a tensor from rank 0, and returns torch's handle to wait on."""
        options = BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        return self._group.broadcast([bucket], options)

    def _stream(self, manifest: Manifest, make: Callable[[Manifest], Tensor]) -> Iterator[tuple[Manifest, Tensor]]:
        """Yields each bucket once it has arrived. The next ones are already in flight, so that the link never waits."""
        flying: deque[tuple[Manifest, Tensor, Any]] = deque()
        size = 0
        try:
            for members in (*self._buckets(manifest), None):
                if members:
                    bucket = make(members)
                    flying.append((members, bucket, self.broadcast(bucket)))
                    size += bucket.nbytes
                while flying and (size > IN_FLIGHT_BYTES or not members):
                    flying[0][2].wait()
                    landed, bucket = flying.popleft()[:2]
                    size -= bucket.nbytes
                    yield landed, bucket
        except Exception:
            flying.clear()  # Its work holds the connections too.
            self.close()
            raise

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
