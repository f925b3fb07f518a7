"""Sends the learner's weights to the replicas, and checks that they then compute what the learner does."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.weight_sync.broadcast import Manifest
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.learner_group import LearnerGroup, LearnerLost
from counterturn.cluster.runtime.pool import Actor
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime, Stuck
from counterturn.cluster.training.self_check import SelfCheck, require_checksum
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SyncCheck:
    gap: float | None
    """The largest of the replicas' gaps in the self-check."""
    kl_sum: float = 0
    tokens: int = 0
    sync_seconds: float = 0
    check_seconds: float = 0


class _Broken(Exception):
    """A member of the broadcast failed, so its group is of no more use."""


def _cause(results: Mapping[str, Any]) -> str | None:
    """A death makes the others fail. Without one, any of the errors may be the first."""
    if dead := [name for name, result in results.items() if isinstance(result, ActorDied)]:
        return f"{dead[0]} died."
    errors = {name: own for name, own in results.items() if isinstance(own, Exception) and not isinstance(own, Stuck)}
    return " ".join(f"{name}: {getattr(error, 'cause', error)!r:.500}." for name, error in errors.items()) or None


class Publisher:
    """For the pool `replicas`, or for `frozen`, which gets the learner's frozen copy."""

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        ranks: LearnerGroup,
        pools: ActorPools,
        manifest: Manifest,
        pool: str = "replicas",
    ) -> None:
        self._plan, self._runtime, self._ranks, self._pools, self._manifest = plan, runtime, ranks, pools, manifest
        self._name, self._pool = pool, pools.policies[pool]
        self.comparable = True
        """Whether the learner still computes with the weights that it sends. If not, only checksums are compared."""
        dtype = plan.recipe.model.compute_dtype(plan.placement.device)
        self._check = SelfCheck(plan.vocabulary, plan.max_context, plan.recipe.sampling.temperature, dtype)
        self._group: list[str] = []
        """The names of the replicas in the broadcast's process group."""

    def newcomers(self) -> list[Actor]:
        """Replicas that wait for their first weights."""
        return [actor for actor in self._pool.started() if actor.state == "starting"]

    async def publish(self, version: int) -> SyncCheck:
        """To every replica that is up, which may be none. The first to get weights calibrate the tolerance."""
        self._version = version
        return await self._reach(self._pool.started)

    async def welcome(self) -> None:
        """Gives the newcomers the last version, while the learner still holds it, and leaves the others at work."""
        await self._reach(self.newcomers)

    async def _reach(self, chosen: Callable[[], list[Actor]]) -> SyncCheck:
        failures, most = 0, self._plan.recipe.cluster.max_restarts
        while replicas := chosen():
            try:
                with self._pools.in_use():
                    return await self._send(replicas)
            except _Broken as error:
                self._group, failures = [], failures + 1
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
        return SyncCheck(None)

    async def _send(self, replicas: list[Actor]) -> SyncCheck:
        began, names = time.perf_counter(), [actor.name for actor in replicas]
        titles = [f"{self._pool.noun} {actor.number}" for actor in replicas]
        placement, ranks = self._plan.placement, [actor.handle for actor in self._ranks.actors]

        async def together(what: str, of_ranks: list[Any], of_replicas: list[Any]) -> tuple[list[Any], list[Any]]:
            results = await self._runtime.settle(what, of_ranks + of_replicas, past_deaths=True)
            own, theirs = results[: len(of_ranks)], results[len(of_ranks) :]
            for actor, name, result in zip(replicas, names, theirs, strict=True):
                if actor.name == name and isinstance(result, Stuck):
                    self._pool.replace(actor)
            callers = titles + [f"Rank {i}" for i in range(len(own))]
            if cause := _cause(dict(zip(callers, theirs + own, strict=True))):
                raise (LearnerLost if any(isinstance(result, ActorDied | Stuck) for result in own) else _Broken)(cause)
            return own, theirs

        # Ray is slow to notice that a silent node is dead, and a broadcast to one would take the learner with it.
        await together("Reaching the replicas", [], [actor.handle.report.remote(0) for actor in replicas])
        if names != self._group:
            meeting = self._ranks.rendezvous(1 + len(replicas) * placement.receivers, self._runtime.patience / 2)
            joins = [own.handle.join.remote(meeting, 1 + i * placement.receivers) for i, own in enumerate(replicas)]
            sender = ranks[0].join.remote(meeting, placement.transport, self._name)
            await together("Forming the weight broadcast", [sender], joins)
            self._group = names

        receives = [actor.handle.receive.remote(self._manifest, self._version) for actor in replicas]
        (sent, *_), held = await together(
            "Sending weights", [own.send.remote(self._manifest, self._name) for own in ranks], receives
        )
        for title, checksum in zip(titles, held, strict=True):
            require_checksum(title, self._version, checksum, sent)
        synced = time.perf_counter()

        async def sample(requests: list[GenerationRequest]) -> list[list[GenerationOutput]]:
            return (await together("The self-check", [], [own.handle.generate.remote(requests) for own in replicas]))[1]

        agreement = SyncCheck(None)
        if self.comparable:
            found = await self._check.run(self._version, titles, sample, partial(self._ranks.call, "score"))
            kl = found.kl()
            agreement = SyncCheck(float(found.gaps().max()), sum(kl), len(kl))
        if new := [
            own for own, name in zip(replicas, names, strict=True) if own.name == name and own.state != "serving"
        ]:
            for actor in new:
                self._pool.admit(actor)
            await self._pools.announce()
        return replace(agreement, sync_seconds=synced - began, check_seconds=time.perf_counter() - synced)
