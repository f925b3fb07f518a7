"""One life of the learner: from a checkpoint to the run's end, a stop, or the death of a rank."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from counterturn.actors.rank import Report
from counterturn.cluster.batches import Batch, Batches
from counterturn.cluster.failures import Failures
from counterturn.cluster.monitor import Monitor
from counterturn.cluster.plan import Plan
from counterturn.cluster.poison import Poison
from counterturn.cluster.pools import Pools
from counterturn.cluster.publisher import Agreement
from counterturn.cluster.ranks import Ranks
from counterturn.cluster.run_folder import RunFolder
from counterturn.cluster.runtime import Runtime
from counterturn.cluster.scoring import LearnedScorers
from counterturn.cluster.stopping import Stopped
from counterturn.cluster.versions import Versions

T = TypeVar("T")


class Life:
    stop: asyncio.Future[None]
    """Done once the run is to save and end. The loop sets it after `start`."""

    def __init__(
        self, plan: Plan, run: RunFolder, runtime: Runtime, monitor: Monitor, ranks: Ranks, pools: Pools
    ) -> None:
        self.plan, self.run, self.monitor, self.ranks = plan, run, monitor, ranks
        self._runtime, self._pools, self._scorers = runtime, pools, LearnedScorers(pools, runtime)
        self.step = self._saved = run.checkpoints.last()
        """The last that has been trained and recorded."""
        self._state = run.checkpoints.state(self.step) if self.step else {}
        self._poison = Poison.restored(self._state.get("poison", {}))
        self.batches, self.failures = Batches(plan, runtime, pools, self._poison), Failures(plan, self._poison)

    async def start(self) -> Agreement:
        """Starts the ranks from the last checkpoint, and gives the replicas their weights."""
        checkpoint = self.run.checkpoints.folder(self.step) if self.step else None
        self.monitor.begin(self._poison)
        self.monitor.stage("starting")
        await self._scorers.begin(checkpoint)
        # vLLM measures its GPU's free memory as it starts, and a learner on the same GPU must not change it meanwhile.
        if not self.plan.placement.shared:
            self._pools.open()
        manifest = await self.ranks.start()
        await self._pools.whole()
        if checkpoint:
            await self.ranks.call("load", checkpoint, self._state["methods"])
        self._versions = Versions(self.plan, self._runtime, self.ranks, self._pools, manifest)
        return await self._versions.begin(self.step)

    def halt(self) -> None:
        if not self.stop.done():
            self.stop.set_result(None)

    async def idly(self, work: Coroutine[Any, Any, T]) -> T:
        """Waits for rollouts. The learner meanwhile gives new replicas their weights, and can stop at once."""
        task = asyncio.create_task(work)
        try:
            while not (task.done() or self.stop.done()):
                if not await self._versions.welcome():
                    events: list[asyncio.Future[Any]] = [task, self.stop, self._pools.change]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            if self.stop.done():
                raise Stopped
            return task.result()
        finally:
            task.cancel()

    @asynccontextmanager
    async def computing(self) -> AsyncIterator[None]:
        """The learner has its GPU to itself."""
        if not self.plan.placement.shared:
            yield
            return
        async with self._pools.asleep():
            yield
            await self.ranks.call("free_memory")

    async def learn(self, step: int, batch: Batch) -> list[Report]:
        self.monitor.stage("learning")
        async with self.computing(), self._scorers.learning(step, batch):
            reports = await self.ranks.step(step, batch, self.run.episode_file)
        self.failures.review_updates(step, reports[0].skipped_updates)
        return reports

    async def publish(self, step: int) -> Agreement:
        self.monitor.stage("syncing")
        # Before a stop, the save must not wait for replicas that the same preemption may have taken.
        return await self._versions.advance(step, publishing=not self.stop.done())

    async def save(self) -> None:
        if self._saved == self.step:
            return
        recipe = self.plan.recipe
        with self.monitor.timed("saving", "checkpoint"):
            with self.run.new_checkpoint(self.step, recipe.checkpoint.keep) as (folder, state):
                state["methods"] = await self.ranks.call("save", folder)
                await self._scorers.save(folder)
                # Every seed derives from these two.
                state |= {"seed": recipe.seed, "groups": self.step * recipe.rollout.groups}
                state["poison"] = vars(self._poison)
            self._saved, self._pools.checkpoint = self.step, self.run.checkpoints.folder(self.step)
        self.monitor.saved()

    async def export(self) -> None:
        self.monitor.stage("exporting")
        if self.plan.recipe.learner.lora:
            with self.run.new_adapter() as folder:
                await self.ranks.call("export_adapter", folder)
        with self.run.new_model() as folder:
            await self.ranks.call("export", folder)
