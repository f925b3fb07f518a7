"""Batches the calls of episodes that run side by side."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

Target = Callable[[list[Any]], Awaitable[list[Any]]]


async def call_directly(target: Target, item: Any) -> Any:
    """The call of an episode that goes at its own pace."""
    (result,) = await target([item])
    if isinstance(result, Exception):
        raise result
    return result


class LockstepBatcher:
    """Episodes in lockstep. Once each has made a call or left, every target gets its calls as one list.

    The lists are in the members' order, so what shares a batch never depends on timing.
    """

    def __init__(self, members: int) -> None:
        self._members = members
        self._waiting: dict[int, tuple[Target, Any, asyncio.Future[Any]]] = {}
        self._sending: set[asyncio.Task[None]] = set()

    async def call(self, member: int, target: Target, item: Any) -> Any:
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._waiting[member] = (target, item, answer)
        self._flush()
        return await answer

    def join(self, members: int) -> None:
        self._members += members

    def leave(self) -> None:
        self._members -= 1
        self._flush()

    def _flush(self) -> None:
        if len(self._waiting) < self._members:
            return
        batches: dict[Target, list[tuple[Any, asyncio.Future[Any]]]] = {}
        for member in sorted(self._waiting):
            target, item, answer = self._waiting.pop(member)
            batches.setdefault(target, []).append((item, answer))
        for target, batch in batches.items():
            task = asyncio.create_task(deliver(target, batch))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)


async def deliver(target: Target, batch: list[tuple[Any, asyncio.Future[Any]]]) -> None:
    """Sends the items as one list, and gives each one's result or error to its future."""
    try:
        results = await target([item for item, _ in batch])
    except Exception as error:
        results = [error] * len(batch)
    for (_, answer), result in zip(batch, results, strict=True):
        if not answer.done():
            (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)
