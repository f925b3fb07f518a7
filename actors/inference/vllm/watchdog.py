"""Kills an engine's own processes when they stop answering, so that its replica starts a new engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

TICK_SECONDS = 1.0
BUSY_SHARE = 0.05
"""Processes that use more than this share of a core are computing."""
BUSY_FACTOR = 10
"""How many times longer processes that compute may be silent, since a first batch may compile kernels."""


class Watchdog:
    """Calls `ping` again and again, and kills `processes` if one call takes more than `patience` seconds."""

    def __init__(
        self, ping: Callable[[], Awaitable[object]], processes: Sequence[psutil.Process], patience: float | None
    ) -> None:
        self._ping = ping
        self._processes = processes
        self._excuses = 0
        self._task = asyncio.create_task(self._watch(patience)) if patience else None

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Allows silence in the body, for a call in which the engine waits for the learner, unless it is frozen."""
        self._excuses += 1
        try:
            yield
        finally:
            self._excuses -= 1

    def close(self) -> None:
        """Stops watching."""
        if self._task:
            self._task.cancel()

    async def _watch(self, patience: float) -> None:
        while await self._answers(patience):
            await asyncio.sleep(TICK_SECONDS)
        logging.getLogger(__name__).warning("An engine has not answered within cluster.patience, and is killed.")
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    async def _answers(self, patience: float) -> bool:
        # Silence is counted in ticks, so that time in which this process itself was suspended counts as one.
        call = asyncio.ensure_future(self._ping())
        silence = 0.0
        try:
            while silence < patience:
                used = self._cpu_seconds()
                if (await asyncio.wait([call], timeout=TICK_SECONDS))[0]:
                    call.exception()  # An engine that has died says so by itself.
                    return True
                is_busy = self._cpu_seconds() - used > BUSY_SHARE * TICK_SECONDS
                is_excused = self._excuses and not self._any_stopped()
                silence = 0 if is_excused else silence + TICK_SECONDS / (BUSY_FACTOR if is_busy else 1)
            return False
        finally:
            call.cancel()

    def _any_stopped(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return any(process.status() == psutil.STATUS_STOPPED for process in self._processes)
        return False

    def _cpu_seconds(self) -> float:
        total = 0.0
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])  # With the children that have ended, such as a compiler.
        return total
