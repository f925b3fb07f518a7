"""The thread on which a process downloads and renders. Its instances share it, and the last to close ends it."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, ClassVar, TypeVar

from counterturn.envs.benchmarks.research.web.browser import Browser

T = TypeVar("T")
Settings = tuple[str, bool, int]
"""The arguments of `Browser`."""


class Background:
    _shared: ClassVar[dict[Settings, "Background"]] = {}
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, settings: Settings) -> None:
        self.browser, self._settings, self._users = Browser(*settings), settings, 0
        self._loop, self._over = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="research", daemon=True)
        self._thread.start()

    @classmethod
    def join(cls, settings: Settings) -> "Background":
        with cls._lock:
            shared = cls._shared[settings] = cls._shared.get(settings) or cls(settings)
            shared._users += 1
            return shared

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def leave(self) -> None:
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
