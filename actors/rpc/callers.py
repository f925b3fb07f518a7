"""Sends the calls of concurrent episodes to actors, either each at once or in lockstep batches.

Rollout code sees only `Caller`. Lockstep exists for exact repeats: the embedded engine's rounding depends on which
requests share a batch, and in lockstep that never depends on timing. Its cost is that each turn waits for the slowest.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

Target = Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]]
"""An actor's method that takes a list of items, and returns a result or an error for each."""


class Caller(Protocol):
    """Makes the calls of one sequential job, such as an episode. The job awaits each method before it uses the next."""

    async def call(self, target: Target[Item, Result], item: Item) -> Result:
        """Sends one item to `target`, and returns its result or raises its error."""

    async def gather(self, jobs: Sequence[Callable[["Caller"], Awaitable[Result]]]) -> list[Result]:
        """Runs the jobs concurrently, each with a caller of its own, and returns their results in the same order."""


async def call_directly(target: Target[Item, Result], item: Item) -> Result:
    """Sends one item in a list of its own, and returns its result or raises its error."""
    (result,) = await target([item])
    if isinstance(result, Exception):
        raise result
    return result


class DirectCaller:
    """A `Caller` that sends each call at once, so that every job goes at its own pace."""

    async def call(self, target: Target[Item, Result], item: Item) -> Result:
        return await call_directly(target, item)

    async def gather(self, jobs: Sequence[Callable[[Caller], Awaitable[Result]]]) -> list[Result]:
        return await asyncio.gather(*(job(self) for job in jobs))


class LockstepCaller:
    """A `Caller` that holds each call back until all jobs of the same root caller have made one or have ended.

    Each target then gets its items as one list, in the order in which the jobs were given to `gather`.
    """

    def __init__(self, batcher: "LockstepBatcher | None" = None, position: tuple[int, ...] = ()) -> None:
        """Without arguments, it makes a root. `position` holds the job's index in each `gather` since the root."""
        self._batcher = batcher or LockstepBatcher(1)
        self._position = position

    async def call(self, target: Target[Item, Result], item: Item) -> Result:
        return await self._batcher.call(self._position, target, item)

    async def gather(self, jobs: Sequence[Callable[[Caller], Awaitable[Result]]]) -> list[Result]:
        # The jobs take over this caller's slot, and the last to end hands it back. If the slot were given up in
        # between, a batch could leave without this caller's next call, depending on timing.
        running = len(jobs)
        self._batcher.join(max(0, running - 1))

        async def run(index: int) -> Result:
            nonlocal running
            try:
                return await jobs[index](LockstepCaller(self._batcher, (*self._position, index)))
            finally:
                running -= 1
                if running:
                    self._batcher.leave()

        return await asyncio.gather(*map(run, range(len(jobs))))


class LockstepBatcher:
    """A barrier with a number of slots. Once each slot has made a call, every target gets its items as one list."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._waiting: dict[Any, tuple[Target[Any, Any], Any, asyncio.Future[Any]]] = {}
        self._sending: set[asyncio.Task[None]] = set()

    async def call(self, slot: int | tuple[int, ...], target: Target[Item, Result], item: Item) -> Result:
        """Waits for the other slots' calls, and returns this item's result. Each list is sorted by `slot`."""
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[slot] = (target, item, answer)
        self._flush()
        return await answer

    def join(self, slots: int) -> None:
        """Adds so many slots, for which the next batch will wait."""
        self._slots += slots

    def leave(self) -> None:
        """Removes one slot, and sends the batch if that slot was the last that it waited for."""
        self._slots -= 1
        self._flush()

    def _flush(self) -> None:
        if len(self._waiting) < self._slots:
            return
        batches: dict[Target[Any, Any], list[tuple[Any, asyncio.Future[Any]]]] = {}
        for slot in sorted(self._waiting):
            target, item, answer = self._waiting.pop(slot)
            batches.setdefault(target, []).append((item, answer))
        for target, batch in batches.items():
            task = asyncio.create_task(_deliver(target, batch))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)


async def _deliver(target: Target[Any, Any], batch: list[tuple[Any, asyncio.Future[Any]]]) -> None:
    """Sends the items as one list, and gives each one's result or error to its future."""
    try:
        results = await target([item for item, _ in batch])
    except Exception as error:
        results = [error] * len(batch)
    for (_, answer), result in zip(batch, results, strict=True):
        if not answer.done():
            (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)
