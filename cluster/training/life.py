"""One life of the learner: from a checkpoint to the run's end, a stop, or the death of a rank."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from counterturn.actors.learner.actor import StepStats
from counterturn.actors.scorer.actor import POOLS
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.failure_policy import FailurePolicy
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.runtime.learner_group import LearnerGroup
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.signals import Stopped, uninterrupted
from counterturn.cluster.store.checkpoints import checksums
from counterturn.cluster.store.quarantine import TaskQuarantine
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.publisher import SyncCheck
from counterturn.cluster.training.scorer_training import LearnedScorers
from counterturn.cluster.training.versions import Versions
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Life:
    """Holds the state of a run for as long as one set of learner ranks lives, and does the stages of a step."""

    def __init__(
        self, plan: Plan, run: RunFolder, runtime: Runtime, monitor: Monitor, ranks: LearnerGroup, pools: ActorPools
    ) -> None:
        self.stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the run is to save and end."""
        self.lost_after = 0
        """The step after which an earlier learner was lost. It is saved this time, since the cause may recur."""
        self._teaching_scorers = False
        self._loaders: set[tuple[str, str]] = set()
        self.plan, self.run, self.monitor, self.ranks = plan, run, monitor, ranks
        self._runtime, self._pools, self._scorers = runtime, pools, LearnedScorers(pools, runtime)
        self.step = self._saved = run.checkpoints.last()
        """The last that has been trained and recorded."""
        self._state = run.checkpoints.state(self.step) if self.step else {}
        self._quarantine = TaskQuarantine.restored(self._state.get("poison", {}))
        self.batches, self.failures = (
            Dispatcher(plan, runtime, pools, self._quarantine),
            FailurePolicy(plan, self._quarantine),
        )

    async def start(self) -> SyncCheck:
        """Starts the ranks from the last checkpoint, and gives the replicas their weights."""
        checkpoint = self.run.checkpoints.folder(self.step) if self.step else None
        self.monitor.begin(self._quarantine)
        self.monitor.stage("starting")
        if checkpoint and self.ranks.work["restarts"]:  # The first life's was verified when the run was opened.
            await asyncio.to_thread(self.run.checkpoints.verify, self.step)
        await self._scorers.begin(checkpoint)
        # vLLM measures its GPU's free memory as it starts, and a learner on the same GPU must not change it meanwhile.
        if not self.plan.placement.shared:
            self._pools.open()
        manifest = await self.ranks.start()
        await self._pools.whole()
        await self._require_same_model()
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
        async with self._pools.offloaded():
            yield
            await self.ranks.call("free_memory")

    async def learn(self, step: int, batch: Batch) -> list[StepStats]:
        """Trains one step, and finishes it even if the run is cancelled meanwhile."""
        self.monitor.stage("learning")
        await self._require_same_model()
        return await uninterrupted(self._learn(step, batch))

    async def _require_same_model(self) -> None:
        """Stops the run if an actor has started since the last call, and may have loaded a model that has changed."""
        pools = (*self._pools.policies.values(), self._pools.workers)
        loaders = {(pool.noun, actor.name) for pool in pools for actor in pool.started()}
        if loaders - self._loaders:
            if change := await asyncio.to_thread(self.run.starting_model.change, self.plan.recipe.model.path):
                raise RunError(f"{change} Put it back, and the same command goes on.")
            self._loaders = loaders

    async def _learn(self, step: int, batch: Batch) -> list[StepStats]:
        self._teaching_scorers = POOLS[True] in self._pools.scorers
        async with self.computing(), self._scorers.learning(step, batch):
            reports = await self.ranks.step(step, batch, self.run.episode_file)
        self._teaching_scorers = False
        return reports

    async def publish(self, step: int) -> SyncCheck:
        self.monitor.stage("syncing")
        # Before a stop, the save must not wait for replicas that the same preemption may have taken.
        return await self._versions.advance(step, publishing=not self.stop.done())

    async def save(self) -> None:
        """Writes a checkpoint of the last recorded step, unless there is one."""
        if self._saved != self.step:
            await uninterrupted(self._save(self.plan.recipe.checkpoint.keep))

    async def save_after_error(self) -> None:
        """Saves the last recorded step if the learner still holds exactly that. It raises no error of its own."""

        async def attempt() -> None:
            if self._teaching_scorers or not await self.ranks.hold(self.step):
                logger.warning(
                    f"The learner failed in the middle of a step, so the last checkpoint is of step {self._saved}."
                )
                return
            # The error may have come from weights that diverged, so the checkpoint before is kept too.
            await self._save(self.plan.recipe.checkpoint.keep + 1)
            logger.info(f"Saved step {self.step}. The same command goes on from there.")

        if self._saved != self.step:
            try:
                await uninterrupted(attempt())
            except Exception as error:
                logger.warning(f"Step {self.step} could not be saved: {getattr(error, 'cause', error)}")

    async def _save(self, keep: int) -> None:
        recipe = self.plan.recipe
        with self.monitor.timed("saving", "checkpoint"):
            with self.run.new_checkpoint(self.step, keep) as (folder, state):
                state["methods"] = await self.ranks.call("save", folder)
                await self._scorers.save(folder)
                # Every seed derives from these two.
                state |= {"seed": recipe.seed, "groups": self.step * recipe.rollout.groups}
                state["poison"] = copy.deepcopy(vars(self._quarantine))
                state["checksums"] = await asyncio.to_thread(checksums, folder)
            self._saved, self._pools.checkpoint = self.step, self.run.checkpoints.folder(self.step)
        self.monitor.saved()

    async def export(self) -> None:
        self.monitor.stage("exporting")
        if self.plan.recipe.learner.lora:
            with self.run.new_adapter() as folder:
                await self.ranks.call("export_adapter", folder)
        with self.run.new_model() as folder:
            await self.ranks.call("export", folder)
