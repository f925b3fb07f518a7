"""Sends weights from learner rank 0 to every replica: over NCCL between GPUs, and over gloo otherwise."""

import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import BarrierOptions, BroadcastOptions, ProcessGroupGloo, Store

from counterturn.actors.weight_sync import nccl
from counterturn.envs.core.errors import require

BUCKET_BYTES = 2**22
ALONE_BYTES = 2**19
"""A weight of this size is a bucket by itself, since copying it into a shared one costs more than a broadcast."""
IN_FLIGHT_BYTES = 2**26
"""Over gloo, buckets are started and awaited in rounds of this size, since waking a thread for each one is slow."""
TICK_SECONDS = 0.2
"""How often a member that waits looks whether the broadcast has been aborted."""
ID_KEY = "nccl-id"
CHECKSUMS = 2**32
"""The modulus of a checksum."""
BITS = {2: torch.int16, 4: torch.int32}

Manifest = list[tuple[str, tuple[int, ...]]]
"""The name and shape of each weight, in the order of sending."""
Transport = Literal["gloo", "nccl"]
"""`gloo` goes through host memory, and `nccl` between GPUs."""


class BroadcastAborted(Exception):
    """Raised in a member that was waiting for the others when `Rendezvous.abort` was called."""


@dataclass(frozen=True)
class Rendezvous:
    """Says where the members of a process group find each other, and how long they wait.

    It is a file, because torch's TCP store asks the name server about every address that it connects to, loopback too.
    """

    path: str
    """It is new for each group, and in a folder that all members see."""
    size: int
    deadline: float
    """Seconds that a member waits for the others in a collective, or to be ready for a weight sync."""
    meeting: float = 60
    """Seconds that it waits for them to join over gloo, which is what a death at that moment costs."""
    stall: float = 300
    """Seconds that it waits for one bucket of weights, or for the others to join over NCCL."""

    def abort(self) -> None:
        """Makes each member of a `Channel` that waits, now or later, raise `BroadcastAborted`."""
        Path(f"{self.path}.abort").write_text("aborted")

    def aborted(self) -> bool:
        """Returns whether any process has called `abort`."""
        # The file is created empty, since a network file system may go on reporting a missing one as missing.
        with Path(f"{self.path}.abort").open("a") as file:
            return file.tell() > 0

    def require_folder(self) -> None:
        """Raises an `InputError` if this node does not see the file's folder."""
        require(
            Path(self.path).parent.is_dir(),
            f"The node {socket.gethostname()} does not see {Path(self.path).parent}. "
            "On a cluster, --out must be on a file system that every node mounts at the same path.",
        )

    def store(self) -> Store:
        """Opens the file store."""
        self.require_folder()
        store = FileStore(self.path, self.size)
        store.set_timeout(timedelta(seconds=self.meeting))
        return store


def checksum(weights: Iterable[Tensor]) -> int:
    """Returns the sum of the weights' bit patterns, which fusing, sharding, reordering and zero padding all keep."""
    total = 0
    for weight in weights:
        patterns = weight.detach().view(BITS[weight.element_size()])
        if patterns.is_cuda:  # In pieces, because torch's sum makes a copy of 16-bit values.
            total += sum(int(piece.sum(dtype=torch.int32)) for piece in patterns.flatten().split(2**24))
        else:  # numpy stays on one thread, where torch's others would compete with the broadcast's.
            total += int(np.add.reduce(patterns.numpy(), axis=None, dtype=np.int32))
    return total % CHECKSUMS


@dataclass
class Work:
    """Something that has been started, and that ends only if the other members of the group take part."""

    rendezvous: Rendezvous
    ended: Callable[[], bool]
    """Waits up to `TICK_SECONDS` for the end, and returns whether it has come."""
    seconds: float

    def wait(self) -> None:
        """Waits up to `seconds` for the end, or raises `BroadcastAborted`. It may be called only once."""
        try:
            # Time is counted in ticks, so that time in which this process itself was suspended counts as one.
            for _ in range(math.ceil(self.seconds / TICK_SECONDS)):
                if self.ended():
                    return
                if self.rendezvous.aborted():
                    break
            raise TimeoutError(f"The other members of the weight broadcast have not answered in {self.seconds:g} s.")
        except Exception:
            if self.rendezvous.aborted():  # A member that has seen it first may have closed its connections.
                raise BroadcastAborted from None
            raise
        finally:
            del self.ended  # It holds gloo's connections, and an error's traceback would keep them open.


class Channel:
    """One member's end of the process group for weight sync, in which the learner is rank 0.

    The group is apart from the learner's own, so that replicas can come and go. Every wait for the other members ends
    when the rendezvous is aborted. After any error the channel is closed, and the members must form a new one.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int, transport: Transport, dtype: torch.dtype) -> None:
        self._rendezvous = rendezvous
        self._over_nccl = transport == "nccl"
        self._device = nccl.Communicator.device if self._over_nccl else "cpu"
        self._dtype = dtype
        self._group: Any = None
        store = rendezvous.store()
        if not self._over_nccl:
            self._group = ProcessGroupGloo(store, rank, rendezvous.size, timedelta(seconds=rendezvous.meeting))
            return
        with self._closed_on_error():
            if rank == 0:
                store.set(ID_KEY, nccl.unique_id().hex())
            Work(rendezvous, partial(_poll, lambda: store.check([ID_KEY])), rendezvous.stall).wait()
            self._group = nccl.Communicator(bytes.fromhex(store.get(ID_KEY).decode()), rank, rendezvous.size)
            self._work(None, rendezvous.stall).wait()
            self._barrier(rendezvous.stall).wait()  # NCCL connects its members at their first collective.

    def send(self, manifest: Manifest, weights: Iterator[tuple[str, Tensor]]) -> int:
        """Broadcasts the weights in buckets, and returns the checksum of what was sent."""
        waiting: dict[str, Tensor] = {}

        def filled(members: Manifest) -> Tensor:
            while members[-1][0] not in waiting:
                name, weight = next(weights)
                waiting[name] = weight.detach().to(self._device, self._dtype).contiguous().view(-1)
            flat = [waiting.pop(name) for name, _ in members]
            return flat[0] if len(flat) == 1 else torch.cat(flat)

        return checksum(bucket for _, bucket in self._stream(manifest, filled))

    def receive(self, manifest: Manifest, places: Mapping[str, Tensor] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields each weight with its name. One that fills a bucket alone is written into its tensor in `places`."""
        lent: dict[str, Tensor] = {}

        def empty(members: Manifest) -> Tensor:
            place = places[members[0][0]] if places and len(members) == 1 else None
            if place is not None and (place.device.type, place.dtype) == (self._device, self._dtype):
                lent[members[0][0]] = place
                return place.view(-1)
            return torch.empty(sum(math.prod(shape) for _, shape in members), dtype=self._dtype, device=self._device)

        try:
            for members, bucket in self._stream(manifest, empty):
                flats = bucket.split([math.prod(shape) for _, shape in members]) if len(members) > 1 else [bucket]
                for (name, shape), flat in zip(members, flats, strict=True):
                    lent.pop(name, None)
                    yield name, flat.view(shape)
        finally:
            # gloo cannot take back a receive. If its sender came back to life, it would overwrite newer weights.
            for place in () if self._over_nccl else lent.values():
                place.data = place.data.clone()

    def close(self) -> None:
        """Leaves the group, without waiting for a collective that is under way."""
        groups, self._group = [self._group], None
        if not self._over_nccl:  # Dropping the group closes its connections, once its collectives have ended.
            threading.Thread(target=groups.clear, daemon=True).start()
        elif groups[0]:
            groups[0].abort()

    def broadcast(self, bucket: Tensor) -> Work:
        """Starts to broadcast a tensor from rank 0."""
        if self._over_nccl:
            return self._work(self._group.broadcast(bucket), self._rendezvous.stall)
        options = BroadcastOptions()
        options.rootRank, options.timeout = 0, timedelta(seconds=self._rendezvous.deadline)
        return self._work(self._group.broadcast([bucket], options), self._rendezvous.stall)

    def _barrier(self, seconds: float) -> Work:
        if self._over_nccl:
            return self._work(self._group.barrier(), seconds)
        options = BarrierOptions()
        options.timeout = timedelta(seconds=self._rendezvous.deadline)
        return self._work(self._group.barrier(options), seconds)

    def _work(self, handle: Any, seconds: float) -> Work:
        """Wraps gloo's handle of a collective. NCCL gives none, since it has one collective at a time."""
        ended = partial(_poll, self._group.idle) if self._over_nccl else partial(_gloo_ended, handle)
        return Work(self._rendezvous, ended, seconds)

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.close()
            raise

    def _stream(self, manifest: Manifest, make: Callable[[Manifest], Tensor]) -> Iterator[tuple[Manifest, Tensor]]:
        """Yields each bucket once it has arrived. Over gloo the next round is already in flight, to fill the link.

        Over NCCL none is. Any call to CUDA might otherwise wait behind a broadcast that never ends, and miss the abort.
        """
        flying: deque[tuple[Manifest, Tensor, Work]] = deque()

        def land(count: int) -> Iterator[tuple[Manifest, Tensor]]:
            for index in reversed(range(count)):  # Once the last has arrived, the others take no wait.
                flying[index][2].wait()
            for _ in range(count):
                yield flying.popleft()[:2]

        size = earlier = 0
        with self._closed_on_error():
            try:
                self._barrier(self._rendezvous.deadline).wait()  # A replica may first finish a long batch.
                for members in self._buckets(manifest):
                    bucket = make(members)
                    flying.append((members, bucket, self.broadcast(bucket)))
                    size += bucket.nbytes
                    if self._over_nccl or size > IN_FLIGHT_BYTES:
                        yield from land(1 if self._over_nccl else earlier)
                        size, earlier = 0, len(flying)
                yield from land(earlier)
                yield from land(len(flying))
                if self._over_nccl:  # A member that aborts may pass garbage on, but never comes here.
                    self._barrier(self._rendezvous.stall).wait()
            finally:
                flying.clear()  # Its work holds the connections too.

    def _buckets(self, manifest: Manifest) -> Iterator[Manifest]:
        """Puts small weights together. A large weight's bias follows it at once, since vLLM keeps one for the other."""
        small: Manifest = []
        filled = 0
        module_of_large = None
        for name, shape in manifest:
            size = math.prod(shape) * self._dtype.itemsize
            module = name.rpartition(".")[0]
            if size >= ALONE_BYTES:
                module_of_large = module
                yield [(name, shape)]
                continue
            small.append((name, shape))
            filled += size
            if filled >= BUCKET_BYTES or module == module_of_large:
                yield small
                small, filled = [], 0
        if small:
            yield small


def _poll(condition: Callable[[], bool]) -> bool:
    """Returns whether the condition holds within one tick. Its pauses grow, so they add a tenth to any wait."""
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) > TICK_SECONDS:
            return False
        time.sleep(waited / 10)
    return True


def _gloo_ended(work: Any) -> bool:
    try:
        if not work.is_completed():
            with suppress(RuntimeError):  # It raises at the timeout too, which leaves the collective running.
                work.wait(timedelta(seconds=TICK_SECONDS))
        return bool(work.is_completed() and work.wait())
    finally:
        del work  # As in `Work.wait`.
