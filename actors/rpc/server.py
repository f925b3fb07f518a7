"""The actor's end of a `BatchedRpcClient`."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from counterturn.actors.rpc.frames import Frames

RpcCall = tuple[int, str, Any]
"""A call is its number, the name of a method, and that method's argument."""
CANCEL = ""
"""In place of a method's name, it cancels the call with that number."""


@dataclass(frozen=True)
class Pace:
    """Says how calls or results gather into the messages of one end."""

    seconds: float
    """The least time between two messages, unless the second is full."""
    items: float = math.inf
    """The number that fills a message."""


RAY_PACE = Pace(seconds=0.01)
SOCKET_PACE = Pace(seconds=0.003, items=16)
"""Small messages let the next actor begin on a burst of calls while this one is still at the rest."""


class Throttle:
    """Runs an action as soon as it is asked for, but no more often than its `pace` allows."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.pace = RAY_PACE
        self._action = action
        self._last = -math.inf
        self._planned = False
        self._asked = 0

    def soon(self) -> None:
        """Counts one more item for the action, which it schedules, or runs at once if that fills a message."""
        self._asked += 1
        if self._asked >= self.pace.items:
            self._asked = 0
            self._action()
        elif not self._planned:
            self._planned = True
            asyncio.get_running_loop().call_at(self._last + self.pace.seconds, self._act)

    def _act(self) -> None:
        self._planned = False
        self._asked = 0
        self._last = asyncio.get_running_loop().time()
        self._action()


class BatchedRpcServer:
    """Runs the calls of one client, and keeps their results until the client fetches them."""

    def __init__(self) -> None:
        self._running: dict[int, asyncio.Task[Any]] = {}
        self._ready: list[tuple[int, Any]] = []
        self._waiter: asyncio.Future[list[tuple[int, Any]]] | None = None
        self._throttle = Throttle(self._hand_over)

    def start(self, number: int, call: Coroutine[Any, Any, Any]) -> None:
        """Starts a call as a task of its own."""
        self._running[number] = asyncio.create_task(call)
        self._running[number].add_done_callback(lambda _: self._done(number))

    def cancel(self, number: int) -> None:
        """Cancels a call if it is still running."""
        if number in self._running:
            asyncio.get_running_loop().call_soon(self._running[number].cancel)  # So that it has begun first.

    async def results(self) -> list[tuple[int, Any]]:
        """Returns the results that are ready. It waits until there is one, or until the client asks again."""
        self._hand_over(even_none=True)
        if not (self._running or self._ready):
            return []
        self._waiter = asyncio.get_running_loop().create_future()
        if self._ready:
            self._throttle.soon()
        return await self._waiter

    def _done(self, number: int) -> None:
        task = self._running.pop(number)
        error = "It was cancelled." if task.cancelled() else task.exception()
        self._ready.append((number, RuntimeError(repr(error)) if error else task.result()))
        self._throttle.soon()

    def _hand_over(self, even_none: bool = False) -> None:
        if self._waiter and (self._ready or even_none):
            if not self._waiter.done():
                self._waiter.set_result(self._ready)
            self._waiter, self._ready = None, []


class SocketRpcServer(BatchedRpcServer):
    """Runs the calls of a `SocketRpcClient`, and sends their results without being asked for them."""

    def __init__(self, frames: Frames) -> None:
        super().__init__()
        self._frames = frames
        self._throttle.pace = SOCKET_PACE

    def _hand_over(self, even_none: bool = False) -> None:
        results, self._ready = self._ready, []
        self._frames.send(results)
