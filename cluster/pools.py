"""The driver's side of the replicas, sandboxes and rollout workers."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

from counterturn.actors.engine import EngineOptions
from counterturn.actors.replica import Replica
from counterturn.actors.sandbox import Sandbox
from counterturn.actors.tally import Tally
from counterturn.actors.worker import Limits, Order, Worker
from counterturn.cluster.plan import Plan
from counterturn.cluster.runtime import Runtime

CLOSING_SECONDS = 10
MOST_THREADS = 8
"""Models that are small enough for a CPU get slower with more."""


@dataclass(frozen=True)
class Batch:
    groups: list[tuple[Any, Tally]]
    """A reference to each packed group, which stays in the object store, and its tally."""
    total: Tally
    seconds: float


def threads_for(plan: Plan, runtime: Runtime, own_kind: int, other_kind: int) -> int:
    """CPU threads for one of `own_kind` processes. Replicas and ranks share the cores only where they overlap."""
    busy = own_kind + (other_kind if plan.placement.max_lag else 0)
    return max(1, min(MOST_THREADS, runtime.host.cores // busy))


class Pools:
    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self._plan, self._runtime, rollout = plan, runtime, plan.recipe.rollout
        self.replicas = [runtime.host.spawn(Replica, gpus=plan.placement.replica_gpus) for _ in range(rollout.replicas)]
        self._sandboxes = [runtime.host.spawn(Sandbox) for _ in range(rollout.sandboxes)]
        self._workers = [runtime.host.spawn(Worker) for _ in range(rollout.workers)]
        self._lockstep = rollout.engine == "embedded"

    @asynccontextmanager
    async def running(self, ranks: int = 0) -> AsyncIterator[None]:
        plan, recipe, placement = self._plan, self._plan.recipe, self._plan.placement
        engine = EngineOptions(
            path=recipe.model.path,
            device=placement.device,
            dtype=recipe.model.compute_dtype(placement.device),
            max_context=plan.max_context,
            threads=threads_for(plan, self._runtime, len(self.replicas) * recipe.rollout.tensor_parallel, ranks),
            transport=placement.transport,
            lora=recipe.learner.lora if ranks else None,
            max_lag=placement.max_lag,
            tensor_parallel=recipe.rollout.tensor_parallel,
            gpu_memory=placement.gpu_memory,
            sleeps=placement.shared,
        )
        deadline = self._runtime.deadline and recipe.rollout.step_deadline
        starts = [
            *(replica.start.remote(recipe.rollout.engine, engine) for replica in self.replicas),
            *(sandbox.start.remote(recipe.env, deadline) for sandbox in self._sandboxes),
            *(own.start.remote(recipe.model, self.replicas, self._sandboxes, self._lockstep) for own in self._workers),
        ]
        try:
            await self._runtime.wait("Starting the replicas, sandboxes and workers", starts)
            yield
        finally:
            closes = asyncio.gather(
                *(own.close.remote() for own in self.replicas + self._sandboxes), return_exceptions=True
            )
            await asyncio.wait([closes], timeout=CLOSING_SECONDS)

    async def tell_replicas(self, method: Literal["sleep", "wake"]) -> None:
        await self._runtime.wait(f"The replicas' {method}", (getattr(own, method).remote() for own in self.replicas))

    async def play(self, orders: Sequence[Order], limits: Limits) -> Batch:
        began, count = time.perf_counter(), len(self._workers)
        shares = [[order for order in orders if order.id % count == worker] for worker in range(count)]
        jobs = [
            worker.play.options(num_returns=1 + len(share)).remote(share, limits)
            for worker, share in zip(self._workers, shares, strict=True)
            if share
        ]
        tallies = await self._runtime.wait("Playing a batch of episodes", [job[0] for job in jobs])
        groups = [group for job, own in zip(jobs, tallies, strict=True) for group in zip(job[1:], own, strict=True)]
        total = Tally()
        for _, tally in groups:
            total += tally
        return Batch(groups, total, time.perf_counter() - began)
