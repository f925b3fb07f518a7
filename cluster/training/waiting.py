"""Waits for rollouts on behalf of the training loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.signals import Stopped
from counterturn.cluster.training.weight_sync import WeightSync

T = TypeVar("T")


class RolloutWaiter:
    """Uses the learner's idle time to send its weights to replicas that have just started."""

    def __init__(self, weight_sync: WeightSync, pools: ActorPools, stop: asyncio.Future[None]) -> None:
        self._weight_sync = weight_sync
        self._pools = pools
        self._stop = stop

    async def wait(self, rollouts: Coroutine[Any, Any, T]) -> T:
        """Returns the result of `rollouts`, or cancels them and raises `Stopped` once the run is asked to stop."""
        task = asyncio.create_task(rollouts)
        try:
            while not (task.done() or self._stop.done()):
                if not await self._weight_sync.sync_new_replicas():
                    events: list[asyncio.Future[Any]] = [task, self._stop, self._pools.change]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            if self._stop.done():
                raise Stopped
            return task.result()
        finally:
            task.cancel()
