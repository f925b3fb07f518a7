"""Trains, saves and restores the scorers that learn beside the policy."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from counterturn.actors.rpc.actor import ActorDied, ObjectLost
from counterturn.actors.scorer.actor import FOLDER, POOLS
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.runtime.clients import RemoteScorer
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime


class LearnedScorers:
    """Calls the actor of the learned scorers, and does nothing in a run that has none.

    If that actor dies, it starts again from the last checkpoint and has lost only its updates since then.
    """

    def __init__(self, pools: ActorPools, runtime: Runtime) -> None:
        self._pool = pools.scorers.get(POOLS[True])
        self._runtime = runtime
        self.mid_step = False
        """Whether they may have learned from a step that has not ended."""

    async def restore(self, checkpoint: Path | None) -> None:
        """Returns them to a checkpoint or to their start, since a restarted learner plays the same groups again."""
        await self._call("Restoring", lambda scorer: scorer.restore(checkpoint))

    @asynccontextmanager
    async def learning(self, step: int, batch: Batch) -> AsyncIterator[None]:
        """Trains them on the batch while the block trains the policy."""
        payloads = [group.payload for group in batch.groups]
        self.mid_step = self._pool is not None
        task = asyncio.create_task(self._call("Training", lambda scorer: scorer.learn(step, *payloads)))
        try:
            yield
            await task
            self.mid_step = False
        finally:
            task.cancel()

    async def save(self, folder: Path, last_checkpoint: Path | None) -> None:
        """Saves them, or copies the last checkpoint's if their actor is down, since a preemption may have taken it."""
        if not await self._call("Saving", lambda scorer: scorer.save(folder)):
            shutil.rmtree(folder / FOLDER, ignore_errors=True)
            if last_checkpoint and (last_checkpoint / FOLDER).exists():
                shutil.copytree(last_checkpoint / FOLDER, folder / FOLDER)

    async def _call(self, verb: str, call: Callable[[RemoteScorer], Awaitable[None]]) -> bool:
        """Returns whether there was an actor, and it lived to answer."""
        calls = [call(actor.client) for actor in (self._pool.serving() if self._pool else ())]
        with suppress(ActorDied, ObjectLost):
            return bool(await self._runtime.wait(f"{verb} the learned scorers", calls))
        return False
