"""Saves, restores and exports a training run."""

import asyncio
import copy
import itertools
import logging
from collections.abc import Iterator

from counterturn.actors.weight_sync.broadcast import Manifest
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.signals import uninterrupted
from counterturn.cluster.store.checkpoints import checksums
from counterturn.cluster.store.quarantine import TaskQuarantine
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.trainer import Trainer
from counterturn.learner.training.minibatches import REPLACEMENTS

logger = logging.getLogger(__name__)


def is_due(step: int, every: int, last: int) -> bool:
    """Returns whether something that happens `every` so many steps, and at the `last`, happens at `step`."""
    return step == last or (every > 0 and step % every == 0)


class Checkpointer:
    """Owns the run's progress: the last trained step, which groups have been trained, and the quarantined tasks.

    It begins at the folder's last checkpoint. Groups that were only in flight count as untrained, so a resumed run
    plays them again and trains every group exactly once. `also_at` is a step to save whatever the schedule says.
    """

    def __init__(self, recipe: Recipe, run: RunFolder, trainer: Trainer, monitor: Monitor, also_at: int) -> None:
        self._recipe = recipe
        self._run = run
        self._trainer = trainer
        self._monitor = monitor
        self._also_at = also_at
        self.step = self._saved_step = run.checkpoints.last()
        state = run.checkpoints.state(self.step) if self.step else {}
        self._method_states = state.get("methods", {})
        self.quarantine = TaskQuarantine.restored(state.get("poison", {}))
        self._next_group: int = state.get("groups", self.step * recipe.rollout.groups)
        """No group from this number on has been trained."""
        self._pending: set[int] = set(state.get("pending", ()))
        """The lower numbers that have not been trained either, because faster groups overtook them."""

    async def restore(self, verify: bool) -> Manifest:
        """Starts the learner from the last checkpoint, after reading all its files back if `verify` is set."""
        if verify and self.step:
            await asyncio.to_thread(self._run.checkpoints.verify, self.step)
        return await self._trainer.start(self._run.checkpoints.last_folder(), self._method_states)

    def untrained_groups(self) -> Iterator[int]:
        """Returns the endless sequence of the numbers of the groups that are still to be trained."""
        return itertools.chain(sorted(self._pending), itertools.count(self._next_group))

    def advance(self, step: int, batch: Batch) -> None:
        """Notes that `step` has been trained on this batch."""
        trained = {group.request.id for group in batch.groups if group.request.id < REPLACEMENTS}
        next_group = max(self._next_group, max(trained) + 1)
        self._pending = self._pending.union(range(self._next_group, next_group)) - trained
        self._next_group = next_group
        self.step = step

    async def save_if_due(self, evaluated: bool) -> None:
        """Saves on the recipe's schedule, and when the step's evaluation is the best so far."""
        every = self._recipe.checkpoint.every
        is_best = every > 0 and evaluated and self._run.best(self.step) == self.step
        if is_best or self.step == self._also_at or is_due(self.step, every, self._recipe.steps):
            await self.save()

    async def save(self) -> None:
        """Writes a checkpoint of the last trained step, unless there is one."""
        if self._saved_step != self.step:
            await uninterrupted(self._write(self._recipe.checkpoint.keep))

    async def save_after_error(self) -> None:
        """Saves the last trained step if the learner still holds exactly that. It raises no error of its own."""

        async def attempt() -> None:
            if not await self._trainer.can_checkpoint(self.step):
                saved = self._saved_step
                logger.warning(
                    f"The learner failed in the middle of a step, so the last checkpoint is of step {saved}."
                )
                return
            # The error may have come from weights that diverged, so the checkpoint before is kept too.
            await self._write(self._recipe.checkpoint.keep + 1)
            logger.info(f"Saved step {self.step}. The same command goes on from there.")

        if self._saved_step != self.step:
            try:
                await uninterrupted(attempt())
            except Exception as error:
                logger.warning(f"Step {self.step} could not be saved: {getattr(error, 'cause', error)}")

    async def export(self) -> None:
        """Writes the final model into the run's folder."""
        self._monitor.stage("exporting")
        await self._trainer.export()

    async def _write(self, keep: int) -> None:
        with self._monitor.timed("saving", "checkpoint"):
            with self._run.new_checkpoint(self.step, keep) as (folder, state):
                state["methods"] = await self._trainer.save(folder)
                # Every task and seed follows from the run's seed and the group's number.
                state |= {"seed": self._recipe.seed, "groups": self._next_group, "pending": sorted(self._pending)}
                state["poison"] = copy.deepcopy(vars(self.quarantine))
                state["checksums"] = await asyncio.to_thread(checksums, folder)
            self._saved_step = self.step
        self._monitor.saved()
