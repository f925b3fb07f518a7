"""Keeps a copy of a run up to date from a thread, so that a slow or absent server never holds up training."""

import logging
import threading
import time
from collections.abc import Callable

from counterturn.cluster.signals import saving_on_stop
from counterturn.learner.doctor.redaction import redact

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0
"""The time between two calls. It doubles with each failure in a row."""
LONGEST_PAUSE_SECONDS = 30.0


class BackgroundCopy:
    """Calls `copy` on a thread of its own after each `request`, and again until a call succeeds.

    `copy` brings the destination up to date with whatever there is when it is called, so requests that pile up cost
    one call. `name` names the destination in the log.
    """

    def __init__(self, name: str, copy: Callable[[], None]) -> None:
        self._name = name
        self._copy = copy
        self._changed = threading.Condition()
        self._requested = 0
        self._served = 0
        self._failures = 0
        self._is_awaited = False
        self._is_closed = False
        self._progress_time = 0.0
        self._patience = 0.0
        self.problem = ""
        """Why the last call failed, or empty text if it succeeded."""
        threading.Thread(target=self._work, name="counterturn-copy", daemon=True).start()

    def request(self) -> None:
        """Asks for a call that begins after now."""
        with self._changed:
            self._requested += 1
            self._changed.notify_all()

    def progressed(self) -> None:
        """Notes that some data has just been sent."""
        self._progress_time = time.monotonic()

    def wait(self, patience: float, deadline: float) -> bool:
        """Waits until every request has been served, and returns whether it has.

        It gives up after `patience` seconds without progress, or `deadline` seconds in all. A first stop signal does
        not end the wait, since a scheduler's grace period is the last chance to copy.
        """
        began = time.monotonic()
        self._patience = patience
        with saving_on_stop() as stop, self._changed:
            self._is_awaited = True
            self._changed.notify_all()
            try:
                while self._served < self._requested and not (self._is_closed or stop.forced.done()):
                    if time.monotonic() >= min(max(self._progress_time, began) + patience, began + deadline):
                        break
                    self._changed.wait(0.2)
            finally:
                self._is_awaited = False
            return self._served == self._requested

    def close(self) -> None:
        """Ends the thread after the call that is under way, which it does not wait for."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while request := self._next_request():
            began, progress_time = time.monotonic(), self._progress_time
            try:
                self._copy()
            except Exception as error:
                if time.monotonic() - began < self._patience:  # A full store takes data each time, and then refuses.
                    self._progress_time = progress_time
                self._failed(error)
            else:
                self._succeeded(request)
            self._pause()

    def _next_request(self) -> int:
        """Waits for a request and returns the newest one's number, or returns 0 once the copy is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._served < self._requested)
            return 0 if self._is_closed else self._requested

    def _failed(self, error: Exception) -> None:
        self._failures += 1
        self.problem = redact(" ".join(str(error).split()) or type(error).__name__)
        if self._failures == 2 and not self._is_closed:  # A single failure is not worth the user's attention.
            logger.warning(f"{self._name} is falling behind, and will catch up when it can. {self.problem}")

    def _succeeded(self, request: int) -> None:
        if self._failures >= 2:
            logger.info(f"{self._name} has caught up.")
        with self._changed:
            self._failures = 0
            self.problem = ""
            self._served = request
            self._changed.notify_all()

    def _pause(self) -> None:
        """Waits before the next call. While the run waits for the copy, it does so only briefly, after a failure."""
        seconds = min(PAUSE_SECONDS * 2 ** min(max(self._failures - 1, 0), 10), LONGEST_PAUSE_SECONDS)
        with self._changed:
            if self._failures:
                self._changed.wait_for(lambda: self._is_closed, PAUSE_SECONDS)
                seconds -= PAUSE_SECONDS
            self._changed.wait_for(lambda: self._is_closed or self._is_awaited, seconds)
