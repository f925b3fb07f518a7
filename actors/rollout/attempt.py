"""One call of a worker's `play`."""

import time
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rpc.client import BatchedRpcClient
from counterturn.actors.rpc.lockstep import LockstepBatcher, Target
from counterturn.actors.rpc.registry import ActorRegistry
from counterturn.actors.scorer.actor import POOLS, Query


class Attempt:
    """Whom its episodes call, and how long their turns spend in each pool."""

    def __init__(
        self, name: str, registry: ActorRegistry, sandboxes: Iterable[BatchedRpcClient], episodes: int, lockstep: bool
    ) -> None:
        self.name, self.batcher, self._registry = name, LockstepBatcher(episodes), registry
        self._lockstep = lockstep
        self.seconds: dict[str, list[float]] = {"replicas": [], "workers": [], "sandboxes": []}
        self.sandboxes = [self._timed("sandboxes", partial(own.call, "run")) for own in sandboxes]
        self.scorers: dict[str, Target] = {pool: partial(self._score, pool) for pool in POOLS.values()}
        self._frozen: dict[str, Target] = {}

    def sampler(self, pool: str, replica: str = "") -> Target:
        def generate(requests: list[GenerationRequest]) -> Awaitable[list[GenerationOutput]]:
            if not self._lockstep:
                requests = [replace(request, mergeable=True) for request in requests]
            return self._registry.call(pool, "generate", requests, requests[0].group, replica)

        return self._timed("replicas", generate)

    def frozen(self, group: int) -> Target:
        """Groups with one replica have one target, so that a wave makes one batch of their turns."""
        names = self._registry.names("frozen") or [""]
        name = names[group % len(names)]
        return self._frozen.setdefault(name, self.sampler("frozen", name))

    def _score(self, pool: str, queries: list[Query]) -> Awaitable[list[list[float]]]:
        return self._registry.call(pool, "score", queries, ascii(queries[0][1][0]))

    def _timed(self, pool: str, target: Target) -> Target:
        seconds = self.seconds[pool]

        async def timed(items: list[Any]) -> list[Any]:
            began = time.perf_counter()
            results = await target(items)
            seconds.extend([time.perf_counter() - began] * len(items))
            return results

        return timed
