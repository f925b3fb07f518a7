"""An actor's side of a `Courier`: runs the calls of one caller, and keeps their results until it comes."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any

RpcCall = tuple[int, str, Any]
"""A call's number, method and argument."""
CANCEL = ""
"""In place of a method: the call with this number is no longer wanted."""
GATHER_SECONDS = 0.01


class Throttle:
    """Does something at once, unless it has just been done."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._last, self._planned = action, -math.inf, False

    def soon(self) -> None:
        if not self._planned:
            self._planned = True
            asyncio.get_running_loop().call_at(self._last + GATHER_SECONDS, self._act)

    def _act(self) -> None:
        self._planned, self._last = False, asyncio.get_running_loop().time()
        self._action()


class BatchedRpcServer:
    def __init__(self) -> None:
        self._running: dict[int, asyncio.Task[Any]] = {}
        self._ready: list[tuple[int, Any]] = []
        self._waiter: asyncio.Future[list[tuple[int, Any]]] | None = None
        self._pace = Throttle(self._hand_over)

    def start(self, number: int, call: Coroutine[Any, Any, Any]) -> None:
        self._running[number] = asyncio.create_task(call)
        self._running[number].add_done_callback(lambda _: self._done(number))

    def cancel(self, number: int) -> None:
        if number in self._running:
            asyncio.get_running_loop().call_soon(self._running[number].cancel)  # After it has begun.

    async def results(self) -> list[tuple[int, Any]]:
        """Waits for at least one, or for the caller's next visit."""
        self._hand_over(even_none=True)
        if not (self._running or self._ready):
            return []
        self._waiter = asyncio.get_running_loop().create_future()
        if self._ready:
            self._pace.soon()
        return await self._waiter

    def _done(self, number: int) -> None:
        task = self._running.pop(number)
        error = "It was cancelled." if task.cancelled() else task.exception()
        self._ready.append((number, RuntimeError(repr(error)) if error else task.result()))
        self._pace.soon()

    def _hand_over(self, even_none: bool = False) -> None:
        if self._waiter and (self._ready or even_none):
            if not self._waiter.done():
                self._waiter.set_result(self._ready)
            self._waiter, self._ready = None, []
