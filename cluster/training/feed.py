"""Brings each step's batch from the rollout workers to the learner's ranks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from counterturn.cluster.planning.task_sampler import replacement, training_requests
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.training.life import Life
from counterturn.cluster.training.lookahead import Lookahead


class Feed:
    def __init__(self, life: Life) -> None:
        self._life, self._recipe, self._tasks = life, life.plan.recipe, life.plan.train_tasks
        self._params = life.plan.rollout_params(evaluating=False)
        rollout = replace(self._recipe.rollout, max_lag=life.plan.placement.max_lag)
        self.ahead = Lookahead(self._play, rollout, self._recipe.steps)

    async def take(self, step: int) -> Batch:
        """Returns once the ranks hold the batch."""
        self._life.monitor.stage("playing")
        batch = await self._deliver(await self._life.idly(self.ahead.take(step)))
        if self._recipe.rollout.resample:
            batch = await self._deliver(await self._resample(step, batch))
        self._life.failures.review(batch)
        return batch

    async def _play(self, step: int) -> Batch:
        return await self._life.batches.play(training_requests(self._recipe, self._tasks, step), self._params)

    async def _deliver(self, batch: Batch) -> Batch:
        life = self._life
        while gone := await life.ranks.deliver(batch):
            batch = await life.idly(life.batches.mend(batch, gone, self._params))
        return batch

    async def _resample(self, step: int, batch: Batch) -> Batch:
        """Drops the groups whose advantages are all zero, and plays others in their place."""
        life, newest = self._life, batch
        for left in reversed(range(self._recipe.rollout.resample + 1)):
            async with life.computing():
                dropped = await life.ranks.zero_advantage_groups(step, newest)
            batch = replace(batch, dropped=batch.dropped | dropped)
            if not (dropped and left):
                break
            old = [group.request for group in newest.groups if group.request.id in dropped]
            requests = [replacement(self._recipe, self._tasks, request) for request in old]
            newest = await self._deliver(await life.idly(life.batches.play(requests, self._params)))
            batch = replace(batch, groups=batch.groups + newest.groups, seconds=batch.seconds + newest.seconds)
        return batch


@asynccontextmanager
async def feeding(life: Life) -> AsyncIterator[Feed]:
    """What is still being played at the end is abandoned."""
    feed = Feed(life)
    async with feed.ahead:
        life.monitor.queued_bytes = feed.ahead.queued_bytes
        yield feed
