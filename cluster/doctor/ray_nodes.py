"""Reaches the nodes of a Ray cluster, each through one actor that holds its GPUs and starts its workers."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from counterturn.learner.doctor.node import LocalNode, Slot
from counterturn.learner.doctor.redaction import redact
from counterturn.learner.doctor.report import Failed, Skipped
from counterturn.learner.doctor.worker import EXIT_SECONDS, IMPORT_SECONDS, MESSAGE_CHARACTERS

T = TypeVar("T")

PLACEMENT_SECONDS = 90
ANSWER_SECONDS = 6 * EXIT_SECONDS
"""How long a node may take to answer, beyond any limit that it enforces itself."""
UNREACHABLE = (
    "Run `ray status`. The node must be alive and have Counterturn installed, and no other job may hold its GPUs."
)


class RayNode:
    """The `Node` of one of the cluster's machines. Its workers inherit what Ray and Counterturn set for an actor."""

    def __init__(self, node_id: str, gpus: int) -> None:
        self.gpus = gpus
        here = NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._actor: Any = ray.remote(LocalNode).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=here).remote()
        self._settings: dict[str, str] | None = None
        self._lost: Failed | None = None

    async def settings(self) -> dict[str, str]:
        if self._settings is None:
            self._settings = await self._answer(self._actor.settings.remote(), PLACEMENT_SECONDS)
        return self._settings

    async def call(self, slot: Slot, function: str, arguments: bytes, seconds: float) -> bytes | Failed | Skipped:
        try:
            await self.settings()  # Waiting for a place has a shorter limit than a call.
            call = self._actor.call.remote(slot, function, arguments, seconds)
            reply: bytes | Failed | Skipped = await self._answer(call, IMPORT_SECONDS + seconds + ANSWER_SECONDS)
        except Failed as failure:
            return failure
        return reply

    async def stop(self) -> None:
        with suppress(Failed):
            await self._answer(self._actor.stop.remote(), ANSWER_SECONDS)

    async def close(self) -> None:
        with suppress(Failed):
            await self._answer(self._actor.close.remote(), ANSWER_SECONDS)
        ray.kill(self._actor)

    async def _answer(self, call: Awaitable[T], seconds: float) -> T:
        """Returns a call's result, or raises `Failed`. A node that was lost once is not waited for again."""
        if self._lost is None:
            try:
                return await asyncio.wait_for(call, seconds)
            except TimeoutError:
                self._lost = Failed(f"Its Ray actor did not answer within {seconds:g} s.", UNREACHABLE)
            except ray.exceptions.RayError as error:
                log = redact(str(error))
                self._lost = Failed(" ".join(log.split())[:MESSAGE_CHARACTERS], UNREACHABLE, log)
        raise self._lost


def ray_nodes() -> dict[str, RayNode]:
    """Returns the live nodes of the connected cluster by name. Nodes that share a name also get a part of their id."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    counts = Counter(node["NodeManagerHostname"] for node in nodes)
    named = {}
    for node in nodes:
        host, node_id = node["NodeManagerHostname"], node["NodeID"]
        name = host if counts[host] == 1 else f"{host}-{node_id[:6]}"
        named[name] = RayNode(node_id, int(node["Resources"].get("GPU", 0)))
    return dict(sorted(named.items()))


def head_address() -> str:
    """Returns the connected cluster's `HOST:PORT`."""
    return str(ray.get_runtime_context().gcs_address)
