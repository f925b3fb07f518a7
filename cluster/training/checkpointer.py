"""Saves, restores and exports a training run."""

import asyncio
import copy
import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from counterturn.actors.weight_sync.broadcast import Manifest
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.signals import uninterrupted
from counterturn.cluster.store.quarantine import TaskQuarantine
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.checkpoint_write import CheckpointWrite
from counterturn.cluster.training.trainer import Trainer
from counterturn.envs.core.errors import RunError
from counterturn.learner.training.minibatches import REPLACEMENTS

logger = logging.getLogger(__name__)


def is_due(step: int, every: int, last: int) -> bool:
    """Returns whether something that happens `every` so many steps, and at the `last`, happens at `step`."""
    return step == last or (every > 0 and step % every == 0)


class Checkpointer:
    """Owns the run's progress: the last trained step, which groups have been trained, and the quarantined tasks.

    It begins at the folder's last checkpoint. Groups that were only in flight count as untrained, so a resumed run
    plays them again and trains every group exactly once. `also_at` is a step to save whatever the schedule says.

    Checkpoints are written in the background, one at a time. Call `close` before dropping it.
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
        self._writing: CheckpointWrite | None = None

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
        """Starts to save on the recipe's schedule, and when the step's evaluation is the best so far."""
        await self._finish()  # This step's update has waited for the ranks to write, so little or nothing is left.
        every = self._recipe.checkpoint.every
        is_best = every > 0 and evaluated and self._run.best(self.step) == self.step
        if self.step in (self._also_at, self._recipe.steps):  # The next step may kill the learner, or there is none.
            await self.save()
        elif is_best or is_due(self.step, every, self._recipe.steps):
            await uninterrupted(self._begin(self._recipe.checkpoint.keep))

    async def save(self) -> None:
        """Writes a checkpoint of the last trained step, unless there is one, and waits until it is on the disk."""
        await uninterrupted(self._save(self._recipe.checkpoint.keep))

    async def save_after_error(self) -> None:
        """Saves the last trained step if the learner still holds exactly that. It raises no error of its own."""

        async def attempt() -> None:
            if not await self._trainer.can_checkpoint(self.step):
                if self._writing:  # Ranks that are stuck answer no call, but their threads go on writing.
                    await self._writing.wait_while_growing(self._recipe.cluster.patience)
                await self._settle()
                if (saved := self._saved_step) != self.step:
                    logger.warning(
                        f"The learner failed in the middle of a step, so the last checkpoint is of step {saved}."
                    )
                return
            with suppress(RunError, OSError):  # If an earlier checkpoint cannot be written, this one may still be.
                await self._finish()
            # The error may have come from weights that diverged, so the checkpoint before is kept too.
            await self._save(self._recipe.checkpoint.keep + 1)
            logger.info(f"Saved step {self.step}. The same command goes on from there.")

        if self._saved_step != self.step:
            try:
                await uninterrupted(attempt())
            except Exception as error:
                logger.warning(f"Step {self.step} could not be saved: {getattr(error, 'cause', error)}")

    async def close(self) -> None:
        """Commits a checkpoint that the ranks have written, and drops one that they have not. It calls no rank."""
        try:
            await uninterrupted(self._settle())
        except OSError as error:
            logger.warning(f"The checkpoint that was being written could not be saved: {error}")

    async def export(self) -> None:
        """Writes the final model into the run's folder."""
        self._monitor.stage("exporting")
        await self._trainer.export()

    async def _save(self, keep: int) -> None:
        await self._finish()
        if self._saved_step != self.step:
            self._monitor.stage("saving")
            await self._begin(keep)
            await self._finish()

    async def _begin(self, keep: int) -> None:
        """Takes the state of the last trained step, and leaves the ranks writing its tensors."""
        step, began = self.step, time.perf_counter()

        def committed() -> None:
            self._saved_step = step
            self._monitor.exporter.observe({"checkpoint_seconds": time.perf_counter() - began})
            self._monitor.saved()

        with ExitStack() as commit:
            folder, state = commit.enter_context(self._run.new_checkpoint(step, keep))
            method_states, files = await self._trainer.save(folder)
            # Every task and seed follows from the run's seed and the group's number.
            state |= {"seed": self._recipe.seed, "groups": self._next_group, "pending": sorted(self._pending)}
            state |= copy.deepcopy({"methods": method_states, "poison": vars(self.quarantine)})
            self._writing = CheckpointWrite(folder, state, files, commit.pop_all(), committed)

    async def _finish(self) -> None:
        """Waits until any checkpoint that is being written has been committed. Raises if it could not be written."""
        if writing := self._writing:
            try:
                await self._trainer.finish_save()
            except RunError:
                await self._settle()
                raise
            if not await uninterrupted(self._settle()):
                raise RunError(f"The learner has written a checkpoint to {writing.folder}, and it is not there.")

    async def _settle(self) -> bool:
        writing, self._writing = self._writing, None
        return bool(writing and await writing.settle())
