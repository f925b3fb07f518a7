"""Measures the time that a call of an environment spends waiting for something that its action did not cause.

Episodes queue for a jail, a simulator or a browser, and a service may hang. The sandbox reads this time when a step
passes its deadline, so that the policy is not blamed for it.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar


class WaitClock:
    """Adds up the waits of one call. Another thread may read it while the call runs."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)
        """The seconds of the waits that have ended, and the start of the one in progress."""

    @property
    def seconds(self) -> float:
        """Returns the time waited so far, including a wait in progress."""
        ended, since = self._state
        return ended if since is None else ended + time.monotonic() - since

    @contextmanager
    def running(self) -> Iterator[None]:
        """Counts the block's time. A block inside another is counted once."""
        ended, outer = self._state
        if outer is None:
            self._state = (ended, time.monotonic())
        try:
            yield
        finally:
            if outer is None:
                self._state = (self.seconds, None)


_clock: ContextVar[WaitClock] = ContextVar("wait_clock")


@contextmanager
def watched(clock: WaitClock) -> Iterator[None]:
    """Has `clock` count the waits of the block."""
    token = _clock.set(clock)
    try:
        yield
    finally:
        _clock.reset(token)


def waiting() -> AbstractContextManager[None]:
    """Marks a block as time that the policy is not to blame for."""
    return _clock.get(WaitClock()).running()


@contextmanager
def queued(lock: AbstractContextManager[object]) -> Iterator[None]:
    """Holds `lock` for the block, and marks the time that it took to get it as waiting."""
    with ExitStack() as stack:
        with waiting():
            stack.enter_context(lock)
        yield
