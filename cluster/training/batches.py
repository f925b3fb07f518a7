"""Brings each step's batch from the queue of groups to the learner's ranks, and does dynamic sampling."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.planning.task_sampler import replacement, training_request
from counterturn.cluster.rollout.cohorts import Cohorts
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.failure_policy import FailurePolicy
from counterturn.cluster.rollout.queue import GroupQueue
from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.cluster.training.trainer import Trainer
from counterturn.cluster.training.waiting import RolloutWaiter


def training_queue(plan: Plan, dispatcher: Dispatcher, numbers: Iterator[int]) -> GroupQueue:
    """Returns a queue that plays the run's groups with these numbers."""
    recipe = plan.recipe
    params = plan.rollout_params(evaluating=False)

    async def play(numbers: Sequence[int]) -> list[PlayedGroup]:
        return await dispatcher.play([training_request(recipe, plan.train_tasks, number) for number in numbers], params)

    return GroupQueue(
        play,
        numbers,
        batch_size=recipe.rollout.groups,
        max_lag=plan.placement.max_lag,
        max_bytes=recipe.rollout.max_queue_bytes,
        steps=recipe.steps,
    )


class BatchLoader:
    """Gives the training loop batches that the learner's ranks already hold."""

    def __init__(
        self,
        plan: Plan,
        queue: GroupQueue,
        start_order: Callable[[], Iterator[int]],
        dispatcher: Dispatcher,
        trainer: Trainer,
        waiter: RolloutWaiter,
        failures: FailurePolicy,
        monitor: Monitor,
    ) -> None:
        self._plan = plan
        self._queue = queue
        self._dispatcher = dispatcher
        self._trainer = trainer
        self._waiter = waiter
        self._failures = failures
        self._monitor = monitor
        self._played = Cohorts(start_order(), plan.recipe.rollout.groups)
        self._delivered = Cohorts(start_order(), plan.recipe.rollout.groups)
        self._params = plan.rollout_params(evaluating=False)

    async def next(self, step: int) -> Batch:
        """Waits for the batch of `step`. Raises `RunError` if too many episodes have failed."""
        began = time.perf_counter()
        self._monitor.stage("playing")
        batch = await self._waiter.wait(self._queue.take(step))
        await self._dispatcher.require_same_data()
        for cohort in self._played.completed_by(batch):
            self._dispatcher.quarantine_culprits(cohort)
        batch = await self._deliver(batch)
        if self._plan.recipe.rollout.resample:
            # Dropping groups changes which rank trains on which, so the batch is delivered again.
            batch = await self._deliver(await self._resample(step, batch))
        for cohort in self._delivered.completed_by(batch):
            self._failures.review(cohort)
        return replace(batch, wait_seconds=time.perf_counter() - began)

    async def _deliver(self, batch: Batch) -> Batch:
        while lost := await self._trainer.deliver(batch):
            batch = await self._waiter.wait(self._dispatcher.replace_lost(batch, lost, self._params))
        return batch

    async def _resample(self, step: int, batch: Batch) -> Batch:
        """Does dynamic sampling: drops the groups whose advantages are all zero, and plays others in their place."""
        recipe = self._plan.recipe
        newest = batch
        for rounds_left in reversed(range(recipe.rollout.resample + 1)):
            dropped = await self._trainer.zero_advantage_groups(step, newest)
            batch = replace(batch, dropped=batch.dropped | dropped)
            if not (dropped and rounds_left):
                break
            old = [group.request for group in newest.groups if group.request.id in dropped]
            requests = [replacement(recipe, self._plan.train_tasks, request) for request in old]
            newest = await self._deliver(await self._waiter.wait(self._dispatcher.play_batch(requests, self._params)))
            batch = batch.extended(newest)
        return batch
