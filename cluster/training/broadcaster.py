"""Sends the learner's weights to one pool of replicas, and checks that they then compute what the learner does."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.actors.weight_sync.broadcast import BroadcastAborted, Manifest, Rendezvous
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.clients import RemoteReplica
from counterturn.cluster.runtime.learner_group import LearnerGroup, LearnerLost
from counterturn.cluster.runtime.pool import Actor
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime, Stuck
from counterturn.cluster.training.self_check import SelfCheck, require_checksum
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)

STALL_FACTOR = 5
"""How many times `cluster.patience` a broadcast may stand still, and its members may then take to leave it. A member
that has died or is frozen is found sooner, so this is for one that still answers, as when its GPU hangs."""

T = TypeVar("T")
Replicas = Mapping[str, Actor[RemoteReplica]]
"""The receivers of one broadcast, by the names that they had when it began. A restart changes an actor's name."""


@dataclass(frozen=True)
class SyncCheck:
    """How well the replicas agreed with the learner after a weight sync, and how long sync and check took."""

    gap: float | None = None
    """The largest of the replicas' gaps in the self-check, or None if there was no check."""
    kl_sum: float = 0
    tokens: int = 0
    sync_seconds: float = 0
    check_seconds: float = 0


class _BroadcastFailed(Exception):
    """A member of the broadcast failed, so its process group must be formed again."""


def _failure(results: Mapping[str, Any]) -> str:
    """Describes why calls failed. A death makes the others fail, and without one any error may have been the first."""
    if dead := [name for name, result in results.items() if isinstance(result, ActorDied)]:
        return f"{dead[0]} died."
    if errors := [
        f"{name}: {getattr(error, 'cause', error)!r:.500}."
        for name, error in results.items()
        if isinstance(error, Exception) and not isinstance(error, Stuck | BroadcastAborted)
    ]:
        stuck = [f"{name} did not answer." for name, result in results.items() if isinstance(result, Stuck)]
        return " ".join(stuck + errors)
    return "It was aborted." if any(isinstance(result, Exception) for result in results.values()) else ""


class Broadcaster:
    """Owns the process group between the learner and the pool `replicas`, or the pool `frozen`.

    A replica serves episodes only after it has received weights and passed the checks.
    """

    def __init__(
        self, plan: Plan, runtime: Runtime, learner: LearnerGroup, pools: ActorPools, manifest: Manifest, pool: str
    ) -> None:
        self._plan = plan
        self._runtime = runtime
        self._learner = learner
        self._pools = pools
        self._manifest = manifest
        self._name = pool
        self._pool = pools.policies[pool]
        dtype = plan.recipe.model.compute_dtype(plan.placement.device)
        temperature = plan.recipe.sampling.temperature
        has_experts = any("experts" in name for name, _ in manifest)
        self._self_check = SelfCheck(plan.vocabulary, plan.max_context, temperature, dtype, has_experts=has_experts)
        self._members: list[str] = []
        """The names of the replicas in the process group."""
        self._rendezvous: Rendezvous | None = None

    def new_replicas(self) -> list[Actor[RemoteReplica]]:
        """Returns the replicas that wait for their first weights."""
        return [actor for actor in self._pool.started() if actor.state == "starting"]

    async def send(self, version: int, *, compare: bool = True, new_only: bool = False) -> SyncCheck:
        """Sends the weights to every replica that is up, which may be none, and tries again if the broadcast breaks.

        Checksums are always compared, and log-probabilities if `compare` is set.
        """
        failures = 0
        most = self._plan.recipe.cluster.max_restarts
        while replicas := self.new_replicas() if new_only else self._pool.started():
            try:
                with self._pools.in_use():
                    return await self._attempt({actor.name: actor for actor in replicas}, version, compare)
            except _BroadcastFailed as error:
                failures += 1
                if failures > most:
                    raise RunError(
                        f"Sending weights failed {failures} times in a row, more than cluster.max_restarts={most}. "
                        f"The last cause: {error}"
                    ) from None
                logger.warning(f"The weight broadcast broke, and is formed again: {error}")
                await self._pools.health_check()
                for actor in replicas:
                    if actor.state == "draining":  # Its requests wait for an update that will not come.
                        self._pool.replace(actor)
        return SyncCheck()

    async def _attempt(self, replicas: Replicas, version: int, compare: bool) -> SyncCheck:
        began = time.perf_counter()
        await self._broadcast(replicas, version)
        synced = time.perf_counter()
        check = await self._compare(replicas, version) if compare else SyncCheck()
        if new := [actor for name, actor in replicas.items() if actor.name == name and actor.state != "serving"]:
            for actor in new:
                self._pool.admit(actor)
            await self._pools.announce()
        return replace(check, sync_seconds=synced - began, check_seconds=time.perf_counter() - synced)

    async def _broadcast(self, replicas: Replicas, version: int) -> None:
        """Forms the process group if its members have changed, sends the weights and compares their checksums."""
        placement = self._plan.placement
        ranks = [actor.client for actor in self._learner.actors]
        clients = [actor.client for actor in replicas.values()]
        # A death that is found here costs less, since no process has yet begun to wait for the dead one.
        await self._collective("Reaching the replicas", replicas, [client.report(0) for client in clients])
        if list(replicas) != self._members:
            patience = self._runtime.patience
            place = self._learner.rendezvous(1 + len(clients) * placement.receivers, patience / 2)
            place = self._rendezvous = replace(place, stall=STALL_FACTOR * patience)
            joins = [client.join(place, 1 + index * placement.receivers) for index, client in enumerate(clients)]
            sender = ranks[0].join(place, placement.transport, self._name)
            await self._collective("Forming the weight broadcast", replicas, joins, [sender])
            self._members = list(replicas)

        receives = [client.receive(self._manifest, version) for client in clients]
        sends = [rank.send(self._manifest, self._name) for rank in ranks]
        received, (sent, *_) = await self._collective("Sending weights", replicas, receives, sends)
        for title, checksum in zip(self._titles(replicas), received, strict=True):
            require_checksum(title, version, checksum, sent)

    async def _compare(self, replicas: Replicas, version: int) -> SyncCheck:
        """Runs the self-check. The first replicas to get weights calibrate its tolerance."""

        async def sample(requests: list[GenerationRequest]) -> list[list[GenerationOutput]]:
            calls = [actor.client.generate(requests) for actor in replicas.values()]
            return (await self._collective("The self-check", replicas, calls))[0]

        comparison = await self._self_check.run(version, self._titles(replicas), sample, self._learner.score)
        kl = comparison.kl()
        return SyncCheck(float(comparison.gaps().max()), sum(kl), len(kl))

    async def _collective(
        self,
        what: str,
        replicas: Replicas,
        replica_calls: Sequence[Awaitable[T]],
        rank_calls: Sequence[Awaitable[Any]] = (),
    ) -> tuple[list[T], list[Any]]:
        """Returns the results of calls that wait for each other, and replaces any replica whose call never ends.

        The first failure aborts the broadcast. The ranks then still gather the remaining weights, to stay in step.
        """
        watched = map(self._unless_withdrawn, replicas.items(), replica_calls)
        tasks = [asyncio.ensure_future(call) for call in (*map(remote_result, rank_calls), *watched)]
        try:
            for _ in range(STALL_FACTOR):
                calls = map(asyncio.shield, tasks)
                results = await self._runtime.wait_collective(what, calls, past_deaths=True, abort=self._abort)
                of_ranks, of_replicas = results[: len(rank_calls)], results[len(rank_calls) :]
                rank_died = any(isinstance(result, ActorDied) for result in of_ranks)
                if rank_died or not any(isinstance(result, Stuck) for result in results):
                    break
        finally:
            for task in tasks:
                task.cancel()
        for (name, actor), result in zip(replicas.items(), of_replicas, strict=True):
            if actor.name == name and isinstance(result, Stuck):
                self._pool.replace(actor)
        callers = self._titles(replicas) + [f"Rank {rank}" for rank in range(len(of_ranks))]
        if cause := _failure(dict(zip(callers, of_replicas + of_ranks, strict=True))):
            learner_lost = any(isinstance(result, ActorDied | Stuck) for result in of_ranks)
            raise (LearnerLost if learner_lost else _BroadcastFailed)(cause)
        return of_replicas, of_ranks

    async def _unless_withdrawn(self, replica: tuple[str, Actor[RemoteReplica]], call: Awaitable[T]) -> T:
        """Returns a call's result, or raises `ActorDied` once the pool has given the replica up.

        Ray takes much longer to fail a call to a node that has fallen silent.
        """
        name, actor = replica
        task = asyncio.ensure_future(remote_result(call))
        try:
            while not task.done():
                if actor.name != name or not actor.started:
                    raise ActorDied("Its pool has given it up.")
                events: list[asyncio.Future[Any]] = [task, self._pools.change]
                await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            return task.result()
        finally:
            task.cancel()

    def _abort(self) -> None:
        self._members = []
        if self._rendezvous:
            self._rendezvous.abort()

    def _titles(self, replicas: Replicas) -> list[str]:
        return [f"{self._pool.noun} {actor.number}" for actor in replicas.values()]
