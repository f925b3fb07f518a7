"""Decides which version of the weights each pool of replicas serves."""

import asyncio

from counterturn.actors.weight_sync.broadcast import Manifest
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.learner_group import LearnerGroup
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.training.broadcaster import Broadcaster, SyncCheck


class WeightSync:
    """Updates the policy's replicas after every step, and the frozen ones every `rollout.frozen_every` steps.

    The version of a set of weights is the number of steps that have been trained.
    """

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        learner: LearnerGroup,
        pools: ActorPools,
        manifest: Manifest,
        monitor: Monitor,
        stop: asyncio.Future[None],
    ) -> None:
        self._learner = learner
        self._monitor = monitor
        self._stop = stop
        self._frozen_every = plan.recipe.rollout.frozen_every
        self._broadcasters = {
            name: Broadcaster(plan, runtime, learner, pools, manifest, name) for name in pools.policies
        }
        self._step = 0

    async def start(self, step: int) -> SyncCheck:
        """Gives the replicas their first weights. Between two refreshes, the frozen ones are the checkpoint's."""
        self._step = step
        if "frozen" in self._broadcasters and step % self._frozen_every:
            await self._send("frozen")
        return await self._advance(sending=True)

    async def update(self, step: int) -> SyncCheck:
        """Sends the weights that `step` has produced, and checks that the replicas then agree with the learner."""
        self._monitor.stage("syncing")
        self._step = step
        # The save before a stop must not wait for replicas that the same preemption may have taken.
        return await self._advance(sending=not self._stop.done())

    async def sync_new_replicas(self) -> bool:
        """Sends weights to the replicas that have none yet, and returns whether there were any."""
        pools = [name for name, broadcaster in self._broadcasters.items() if broadcaster.new_replicas()]
        for name in pools:
            await self._send(name, new_only=True)
        return bool(pools)

    async def _advance(self, sending: bool) -> SyncCheck:
        if "frozen" in self._broadcasters and self._step % self._frozen_every == 0:
            await self._learner.freeze()
            if sending:
                await self._send("frozen")
        return await self._send("replicas") if sending else SyncCheck()

    async def _send(self, pool: str, new_only: bool = False) -> SyncCheck:
        """Sends a pool its version. Log-probabilities are compared only while the learner has those same weights."""
        version = self._step - (self._step % self._frozen_every if pool == "frozen" else 0)
        return await self._broadcasters[pool].send(version, compare=version == self._step, new_only=new_only)
