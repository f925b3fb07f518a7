"""Runs a process's downloads and rendering on one background thread."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, ClassVar, TypeVar

from counterturn.envs.benchmarks.research.web.browser import Browser

T = TypeVar("T")
Settings = tuple[str, bool, int]
"""Holds the arguments of `Browser`."""


class Background:
    """Owns a thread with an event loop, and the browser that runs on it.

    Environment instances with the same settings share one. It is reference-counted by `join` and `leave`.
    """

    _shared: ClassVar[dict[Settings, "Background"]] = {}
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, settings: Settings) -> None:
        self.browser = Browser(*settings)
        self._settings = settings
        self._users = 0
        self._loop = asyncio.new_event_loop()
        self._over = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="research", daemon=True)
        self._thread.start()

    @classmethod
    def join(cls, settings: Settings) -> "Background":
        """Returns the shared instance for these settings, starting it if needed. Pair each call with `leave`."""
        with cls._lock:
            shared = cls._shared[settings] = cls._shared.get(settings) or cls(settings)
            shared._users += 1
            return shared

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the background loop, and blocks until it has a result."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def leave(self) -> None:
        """Drops one reference. The last one stops the browser and the thread."""
        with self._lock:
            self._users -= 1
            if self._users:
                return
            del self._shared[self._settings]
        self.run(self.browser.stop())
        self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._over.wait())
