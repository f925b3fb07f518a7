"""The driver's side of the scorers: their lessons, and their place in a checkpoint."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from counterturn.actors.rpc.actor import ActorDied, ObjectLost
from counterturn.actors.scorer.actor import FOLDER, POOLS
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime


class LearnedScorers:
    """An actor that dies starts again from the last checkpoint, and has lost only its lessons since then."""

    def __init__(self, pools: ActorPools, runtime: Runtime) -> None:
        self._pools, self._runtime = pools, runtime

    async def begin(self, checkpoint: Path | None) -> None:
        """After the learner's death the same groups are played again, so what they taught must be forgotten."""
        self._pools.checkpoint = checkpoint
        await self._call("restore", checkpoint)

    @asynccontextmanager
    async def learning(self, step: int, batch: Batch) -> AsyncIterator[None]:
        """They learn from the batch while the policy does."""
        task = asyncio.create_task(self._call("learn", step, *(group.payload for group in batch.groups)))
        try:
            yield
            await task
        finally:
            task.cancel()

    async def save(self, folder: Path) -> None:
        """It waits for no actor to start, since a preemption may have taken its node."""
        if not await self._call("save", folder):
            shutil.rmtree(folder / FOLDER, ignore_errors=True)
            if (last := self._pools.checkpoint) and (last / FOLDER).exists():
                shutil.copytree(last / FOLDER, folder / FOLDER)

    async def _call(self, method: str, *arguments: Any) -> bool:
        """Whether there was an actor, and it lived to answer."""
        pool = self._pools.by_name.get(POOLS[True])
        calls = [getattr(actor.handle, method).remote(*arguments) for actor in (pool.serving() if pool else ())]
        with suppress(ActorDied, ObjectLost):
            return bool(await self._runtime.wait(f"The learned scorers' {method}", calls))
        return False
