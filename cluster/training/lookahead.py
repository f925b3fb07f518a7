"""Plays the batches of later steps while the learner trains, as far ahead as lag and memory allow."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self

from counterturn.cluster.config.schema import RolloutOptions
from counterturn.cluster.runtime.batch import Batch


class Lookahead:
    def __init__(self, play: Callable[[int], Coroutine[Any, Any, Batch]], options: RolloutOptions, steps: int) -> None:
        self._play, self._options, self._steps = play, options, steps
        self._ahead: dict[int, asyncio.Task[Batch]] = {}
        self._largest = 0
        """Bytes in the largest batch so far, which stands for those that are still being played."""

    async def take(self, step: int) -> Batch:
        """To be called once the replicas hold version `step - 1`. Batches begun now then lag by `max_lag` at most."""
        self._begin(step)
        batch = await self._ahead[step]
        self._largest = max(self._largest, batch.total.counts["bytes"])
        self._begin(step)  # The first batch has only now shown how many fit.
        del self._ahead[step]
        return batch

    def queued_bytes(self) -> int:
        """Of the batches that have been played, and wait for the learner."""
        played = (task for task in self._ahead.values() if task.done() and not (task.cancelled() or task.exception()))
        return sum(task.result().total.counts["bytes"] for task in played)

    def _begin(self, step: int) -> None:
        fitting = self._options.max_queue_bytes // self._largest if self._largest else 0
        for own in range(step, min(self._steps, step + min(self._options.max_lag, fitting)) + 1):
            if own not in self._ahead:
                self._ahead[own] = asyncio.create_task(self._play(own))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._ahead.values():
            task.cancel()
        await asyncio.gather(*self._ahead.values(), return_exceptions=True)
