"""Sends a run's metrics to the experiment trackers that its recipe names."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, Protocol

from counterturn.cluster.signals import Stopped
from counterturn.cluster.store.background import BackgroundCopy
from counterturn.cluster.store.observer import RunObserver
from counterturn.cluster.store.run_folder import MetricsRow, RunFolder
from counterturn.envs.core.errors import Terminated

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
"""A run that has ended gives up on a tracker after this long without progress."""

Outcome = Literal["finished", "stopped", "failed"]


class Point(NamedTuple):
    """Holds the numbers in one row of metrics, and the time at which this process first saw them."""

    step: int
    time: float
    values: dict[str, float]


class Tracker(Protocol):
    """A place that shows a run's curves. Its methods are called from one thread, and may be slow or raise."""

    name: str

    def reset(self, points: Sequence[Point], progressed: Callable[[], None]) -> None:
        """Makes the run's curves hold exactly these points, whatever an earlier job or a failed call left there."""

    def extend(self, points: Sequence[Point], progressed: Callable[[], None]) -> None:
        """Adds points to the curves."""

    def finish(self, outcome: Outcome) -> None:
        """Notes how the job has ended."""


class TrackerFeed(RunObserver):
    """Passes a run's rows to a tracker in the background. After a rewind or a failure, it resets the tracker."""

    def __init__(self, tracker: Tracker, rows: Sequence[MetricsRow]) -> None:
        self._tracker = tracker
        self._lock = threading.Lock()
        self._points: list[Point] = []
        self._sent: int | None = None
        """How many of the points the tracker has, or None if that is not known."""
        self._outcome: Outcome | None = None
        self.copy = BackgroundCopy(tracker.name, self._send)
        self.rewound(rows)

    def recorded(self, row: MetricsRow) -> None:
        """Queues a row."""
        with self._lock:
            self._points.append(_point(row))
        self.copy.request()

    def rewound(self, rows: Sequence[MetricsRow]) -> None:
        """Queues a reset to these rows."""
        with self._lock:
            self._points = list(map(_point, rows))
            self._sent = None
        self.copy.request()

    def finish(self, outcome: Outcome, deadline: float) -> None:
        """Waits for the tracker to take the last rows, and warns if it does not."""
        self._outcome = outcome
        self.copy.request()
        if not self.copy.wait(PATIENCE_SECONDS, deadline):
            logger.warning(
                f"{self._tracker.name} lacks some of the run's metrics. {self.copy.problem or 'It is too slow.'} "
                "The same command sends the rest."
            )

    def _send(self) -> None:
        with self._lock:
            outcome = self._outcome
            points = self._points
            sent = self._sent
            new = points[sent or 0 :]
            self._sent = None
        if sent is None:
            self._tracker.reset(new, self.copy.progressed)
        else:
            self._tracker.extend(new, self.copy.progressed)
        with self._lock:
            if points is self._points:  # Otherwise the run has been rewound meanwhile.
                self._sent = (sent or 0) + len(new)
        if outcome:
            self._tracker.finish(outcome)


@contextmanager
def feeding(tracker: Tracker, run: RunFolder, deadline: float) -> Iterator[TrackerFeed]:
    """Keeps a tracker's curves the same as the run's `metrics.jsonl` during the block."""
    feed = TrackerFeed(tracker, run.lines())
    run.observers.append(feed)
    try:
        try:
            yield feed
        except (Exception, Terminated) as error:
            feed.finish("stopped" if isinstance(error, Stopped | Terminated) else "failed", deadline)
            raise
        feed.finish("finished", deadline)
    finally:
        run.observers.remove(feed)
        feed.copy.close()


def _point(row: MetricsRow) -> Point:
    numbers = {name: float(value) for name, value in row.items() if isinstance(value, int | float)}
    values = {name: value for name, value in numbers.items() if name != "step" and math.isfinite(value)}
    return Point(row["step"], time.time(), values)
