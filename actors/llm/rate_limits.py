"""Waits out a server's rate limit, and keeps that wait from using up an environment's deadline."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from counterturn.actors.rpc.actor import ActorDied

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30
LONGEST_RETRY_AFTER = 600
LONGEST_BLOCK = 300
"""Seconds for which a server may refuse every call before its limit is taken for a spent quota."""
LONGEST_WAIT = 3600
"""Seconds for which one call may be refused while others get through."""
POLL_SECONDS = 1.0


def backoff(tries: int) -> float:
    """Returns the seconds to pause after so many tries. It is random, so that calls do not all come back at once."""
    return min(LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** min(tries, 20)) * random.uniform(0.5, 1)


class RateLimiter:
    """Holds back the calls to one server while it limits their rate, and knows when to give up."""

    def __init__(self) -> None:
        self.waiting = 0
        """How many calls are held back now."""
        self._now = asyncio.get_running_loop().time
        self._paused_until = 0.0
        self._blocked_since: float | None = None
        self._last_refused = 0.0

    def pause(self, seconds: float) -> None:
        """Holds back every call, since a server's `Retry-After` is meant for all that this process sends."""
        self._paused_until = max(self._paused_until, self._now() + seconds)

    async def wait(self, seconds: float = 0) -> None:
        """Waits for so many seconds, and then until no pause is in force."""
        until = self._now() + seconds
        self.waiting += 1
        try:
            while (left := max(until, self._paused_until) - self._now()) > 0:
                await asyncio.sleep(left)
        finally:
            self.waiting -= 1

    def note_success(self) -> None:
        """Records that the server has answered a call."""
        self._blocked_since = None

    def note_limit(self, began: float) -> bool:
        """Records a rate limit on a call that began at that time, and tells whether it is still worth waiting."""
        now = self._now()
        if self._blocked_since is None or now > max(self._last_refused, self._paused_until) + LONGEST_BLOCK:
            self._blocked_since = now
        self._last_refused = now
        return now - self._blocked_since < LONGEST_BLOCK and now - began < LONGEST_WAIT


async def with_deadline_extended(
    deadline: asyncio.Timeout | None, call: Awaitable[T], rate_limited: Callable[[], Awaitable[bool]]
) -> T:
    """Returns the result of a call to a helper LLM, and moves `deadline` on for as long as the helper is held back."""
    loop = asyncio.get_running_loop()
    if not (deadline and (when := deadline.when() or 0) > (began := loop.time())):
        return await call
    polling: list[asyncio.Task[None]] = []

    def poll() -> None:  # Most calls end before this, and so cost no task.
        polling.append(asyncio.create_task(_extend(deadline, when, began, rate_limited)))

    timer = loop.call_later(_poll_seconds(when - began), poll)
    try:
        return await call
    finally:
        timer.cancel()
        for task in polling:
            task.cancel()


async def _extend(
    deadline: asyncio.Timeout, when: float, began: float, rate_limited: Callable[[], Awaitable[bool]]
) -> None:
    """Adds to a deadline each interval that ends under a rate limit. At the time `began`, the deadline was `when`."""
    now = asyncio.get_running_loop().time
    # The call itself reports a death, and a deadline cannot be moved once its step is over.
    with suppress(ActorDied, RuntimeError):
        while True:
            if await rate_limited():  # Of several calls in one step, each moves the deadline over the same seconds.
                deadline.reschedule(max(deadline.when() or 0, when + now() - began))
            if (when := deadline.when() or 0) <= (began := now()):
                return
            await asyncio.sleep(_poll_seconds(when - began))


def _poll_seconds(left: float) -> float:
    return min(POLL_SECONDS, max(POLL_SECONDS / 100, left / 4))
