"""Routes the calls of one `Worker.play` to replicas, sandboxes and scorers, and times them."""

import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from counterturn.actors.inference.client import ReplicaClient
from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rpc.callers import Target
from counterturn.actors.rpc.client import BatchedRpcClient, stub
from counterturn.actors.rpc.registry import ActorRegistry
from counterturn.actors.sandbox.actor import Sandbox
from counterturn.actors.sandbox.env_instance import EnvCall, EnvResult
from counterturn.actors.scorer.actor import POOLS, Query
from counterturn.actors.scorer.client import ScorerClient

Sampler = Callable[[list[GenerationRequest]], Awaitable[list[GenerationOutput]]]
T = TypeVar("T")
R = TypeVar("R")


class Attempt:
    """One attempt at playing some groups. It owns the targets that their episodes call, and the time spent in each.

    Each actor has one target here, since lockstep makes one batch of the calls to the same target.
    """

    def __init__(
        self, name: str, registry: ActorRegistry, sandboxes: Iterable[BatchedRpcClient], *, lockstep: bool
    ) -> None:
        self.name = name
        self.seconds: dict[str, list[float]] = {"replicas": [], "workers": [], "sandboxes": []}
        """How long each turn spent in each pool."""
        self.scorers: dict[str, Target[Query, list[float]]] = {
            pool: ScorerClient(registry, pool).score for pool in POOLS.values()
        }
        self._registry = registry
        self._lockstep = lockstep
        self._samplers: dict[tuple[str, str], Sampler] = {}
        self._sandboxes: list[Target[EnvCall, EnvResult]] = [
            self._timed("sandboxes", stub(client, Sandbox).run) for client in sandboxes
        ]

    def sampler(self, pool: str, replica: str) -> Sampler:
        """Returns the target that generates on a replica. Without lockstep, the replica makes the batches itself."""
        client = ReplicaClient(self._registry, pool, replica)

        async def generate(requests: list[GenerationRequest]) -> list[GenerationOutput]:
            if not self._lockstep:
                requests = [replace(request, mergeable=True) for request in requests]
            return await client.generate(requests)

        return self._samplers.setdefault((pool, replica), self._timed("replicas", generate))

    def frozen_sampler(self, group: int) -> Sampler:
        """Returns the target that generates with the frozen policy for a group. Groups go round-robin by their id."""
        names = self._registry.names("frozen") or [""]
        return self.sampler("frozen", names[group % len(names)])

    def sandbox(self, episode: int) -> Target[EnvCall, EnvResult]:
        """Returns the sandbox for an episode, given its number in the run. Episodes go round-robin."""
        return self._sandboxes[episode % len(self._sandboxes)]

    def _timed(self, pool: str, target: Callable[[list[T]], Awaitable[R]]) -> Callable[[list[T]], Awaitable[R]]:
        seconds = self.seconds[pool]

        async def timed(items: list[T]) -> R:
            began = time.perf_counter()
            results = await target(items)
            seconds.extend([time.perf_counter() - began] * len(items))
            return results

        return timed
