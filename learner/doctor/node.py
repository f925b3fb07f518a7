"""Keeps the worker processes of one machine, and the temporary folder that takes all that they write."""

import asyncio
import os
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from counterturn.learner.doctor.redaction import settings
from counterturn.learner.doctor.report import Failed, Skipped
from counterturn.learner.doctor.worker import Worker

DEFAULTS = {"NCCL_DEBUG": "WARN", "OMP_WAIT_POLICY": "PASSIVE", "TOKENIZERS_PARALLELISM": "false"}
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH", "MPLCONFIGDIR")
MOST_THREADS = 4


class Slot(NamedTuple):
    """Names one of a node's workers."""

    gpu: int | None
    """The one GPU that it sees, counted among those that the node sees. With None it computes on the CPU."""
    number: int = 0
    """Tells apart the workers on one device."""


class Node(Protocol):
    """A machine that runs checks: this one, or a node of a Ray cluster."""

    async def settings(self) -> dict[str, str]:
        """Returns the environment variables that a report shows."""

    async def call(self, slot: Slot, function: str, arguments: bytes, seconds: float) -> bytes | Failed | Skipped:
        """Makes a `Worker.call`. A worker whose call failed is stopped, since a CUDA error spoils its process."""

    async def stop(self) -> None:
        """Stops every worker. The next call starts a new one."""

    async def close(self) -> None:
        """Stops every worker, and removes what they wrote."""


class LocalNode:
    """The `Node` of the machine that it is built on. Its workers get this process's environment, and `variables`."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        # The name is short because Ray and vLLM put sockets in the folder, whose paths may have only 107 bytes.
        self._folder = tempfile.TemporaryDirectory(prefix="ct-", ignore_cleanup_errors=True)
        self._variables = dict(variables or {})
        self._workers: dict[Slot, Worker] = {}

    async def settings(self) -> dict[str, str]:
        return settings()

    async def call(self, slot: Slot, function: str, arguments: bytes, seconds: float) -> bytes | Failed | Skipped:
        if slot not in self._workers:
            log = Path(self._folder.name, f"{slot.gpu}-{slot.number}.log")
            self._workers[slot] = Worker(self._environment(slot), log)
        worker = self._workers[slot]
        reply = await worker.call(function, arguments, seconds)
        if isinstance(reply, Failed):
            await worker.stop()
            # On a cluster a call that was given up goes on, and its slot may have a new worker by now.
            self._workers = {other: kept for other, kept in self._workers.items() if kept is not worker}
        return reply

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._workers.values()))
        self._workers.clear()

    async def close(self) -> None:
        await self.stop()
        self._folder.cleanup()

    def _environment(self, slot: Slot) -> dict[str, str]:
        folder = self._folder.name
        threads = {"OMP_NUM_THREADS": str(min(MOST_THREADS, max(1, (os.cpu_count() or 1) // 2)))}
        forced = {"TMPDIR": folder, "RAY_TMPDIR": folder, "HF_HUB_OFFLINE": "1"}
        forced |= {name: str(Path(folder, name.lower())) for name in CACHES}
        if slot.gpu is not None:  # As Ray does for a learner rank or a replica.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            forced["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot.gpu].strip() if visible else str(slot.gpu)
        return DEFAULTS | threads | dict(os.environ) | forced | self._variables


def this_node() -> LocalNode:
    """Returns this machine as the only node, whose collectives stay on loopback as those of a run on it do."""
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return LocalNode({"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface})
