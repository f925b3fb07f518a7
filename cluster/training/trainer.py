"""The driver's side of a learner step."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.actors.learner.actor import StepStats
from counterturn.actors.weight_sync.broadcast import Manifest
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.runtime.learner_group import LearnerGroup
from counterturn.cluster.runtime.pool import Pool
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.signals import uninterrupted
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.scorer_training import LearnedScorers
from counterturn.envs.core.errors import RunError


@dataclass(frozen=True)
class TrainedStep:
    """What each rank reported of a step, and how long the step took."""

    ranks: list[StepStats]
    seconds: float


class Trainer:
    """Updates the policy on the learner's ranks, and any learned scorers beside it.

    A colocated replica is offloaded whenever the learner computes.
    """

    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        learner: LearnerGroup,
        scorers: LearnedScorers,
        pools: ActorPools,
        monitor: Monitor,
    ) -> None:
        self._plan = plan
        self._run = run
        self._learner = learner
        self._scorers = scorers
        self._pools = pools
        self._monitor = monitor
        self._checked_actors: set[tuple[str, str]] = set()

    async def start(self, checkpoint: Path | None, method_states: dict[str, Any]) -> Manifest:
        """Starts the learner from a checkpoint or the recipe's model, and waits for the pools."""
        await self._scorers.restore(checkpoint)
        # vLLM measures its GPU's free memory as it starts, and a learner on the same GPU must not change it meanwhile.
        if not self._plan.placement.colocated:
            self._pools.open()
        manifest = await self._learner.start()
        self._run.write_header(self._run.header() | {"learner": self._learner.settings})
        await self._pools.wait_ready()
        await self._require_same_model()
        if checkpoint:
            await self._learner.load(checkpoint, method_states)
        return manifest

    async def deliver(self, batch: Batch) -> set[int]:
        """Sends the ranks their groups. Returns the ids of those that were lost with a node."""
        return await self._learner.deliver(batch)

    async def zero_advantage_groups(self, step: int, batch: Batch) -> set[int]:
        """Returns the ids of the groups of a delivered batch that would give no gradient."""
        async with self._gpu_to_learner():
            return await self._learner.zero_advantage_groups(step, batch)

    async def step(self, step: int, batch: Batch) -> TrainedStep:
        """Trains on a delivered batch, and finishes the step even if the run is cancelled meanwhile."""

        async def train() -> list[StepStats]:
            async with self._gpu_to_learner(), self._scorers.learning(step, batch):
                return await self._learner.step(step, batch, self._run.episode_file)

        began = time.perf_counter()
        self._monitor.stage("learning")
        await self._require_same_model()
        return TrainedStep(await uninterrupted(train()), time.perf_counter() - began)

    async def can_checkpoint(self, step: int) -> bool:
        """Returns whether the policy and the scorers are exactly as `step` left them, and so can be saved."""
        return not self._scorers.mid_step and await self._learner.holds(step)

    async def save(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        """Saves the learned scorers, and makes the ranks start to write their tensors in the background.

        Returns the credit methods' states, and the names of the ranks' files.
        """
        begun = await self._learner.save(folder)
        await self._scorers.save(folder, self._run.checkpoints.last_folder())
        return begun

    async def finish_save(self) -> None:
        """Waits until the ranks have written their tensors, and raises `RunError` if one could not."""
        await self._learner.finish_save()

    async def export(self) -> None:
        """Writes the run's final model, and its adapter if it has one."""
        if self._plan.recipe.learner.lora:
            with self._run.new_adapter() as folder:
                await self._learner.export_adapter(folder)
        with self._run.new_model() as folder:
            await self._learner.export(folder)

    @asynccontextmanager
    async def _gpu_to_learner(self) -> AsyncIterator[None]:
        if not self._plan.placement.colocated:
            yield
            return
        async with self._pools.offloaded():
            yield
            await self._learner.free_memory()

    async def _require_same_model(self) -> None:
        """Stops the run if an actor has started since the last call, and may have loaded a model that has changed."""
        pools: list[Pool[Any]] = [*self._pools.policies.values(), self._pools.workers]
        actors = {(pool.noun, actor.name) for pool in pools for actor in pool.started()}
        if actors - self._checked_actors:
            model = self._plan.recipe.model
            change = await asyncio.to_thread(self._run.starting_model.change, model.path, model.chat_template)
            if not change and (teacher := self._plan.recipe.credit_pipeline.teacher):
                change = await asyncio.to_thread(self._run.teacher.change, teacher)
            if change:
                raise RunError(f"{change} Restore the model's files, and run the same command to resume.")
            self._checked_actors = actors
