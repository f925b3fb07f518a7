"""Writes a run's metrics as TensorBoard's event files."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from counterturn.cluster.monitoring.tracking import Outcome, Point

SUFFIX = ".counterturn"


class TensorBoardLog:
    """The tracker that keeps one event file in `folder`, with each step once.

    A reset writes a new file. It begins with the event by which a TensorBoard that is watching drops what it has read.
    """

    name = "TensorBoard"

    def __init__(self, folder: Path, recipe: dict[str, Any]) -> None:
        self._folder = folder
        self._recipe = recipe
        self._file = Path()

    def reset(self, points: Sequence[Point], progressed: Callable[[], None]) -> None:
        """Writes the points to a new file, each with the time that it had before, and empties the earlier files."""
        self._folder.mkdir(exist_ok=True)
        earlier = sorted(self._folder.glob(f"events.out.tfevents.*{SUFFIX}"))
        events = (event for path in earlier for event in LegacyEventFileLoader(str(path)).Load())
        times = {event.step: event.wall_time for event in events if _has_scalars(event)}
        now = time.time()
        # TensorBoard reads files in the order of their names, and two machines' clocks may differ.
        number = max([int(now), *(int(path.suffixes[-2][1:]) + 1 for path in earlier)])
        self._file = self._folder / f"events.out.tfevents.{number}{SUFFIX}"
        text = "".join(f"    {line}\n" for line in tomli_w.dumps(self._recipe).splitlines())
        self._append(
            [
                Event(wall_time=now, file_version="brain.Event:2"),
                Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)),
                Event(wall_time=now, step=0, summary=text_pb("recipe", text)),
            ]
        )
        self.extend([point._replace(time=times.get(point.step, point.time)) for point in points], progressed)
        for path in earlier:
            # A TensorBoard that is watching never gets past a file that was deleted under it.
            if path.stat().st_size:
                path.write_bytes(b"")

    def extend(self, points: Sequence[Point], progressed: Callable[[], None]) -> None:
        """Appends the points to the file."""
        self._append(map(_event, points))
        progressed()

    def finish(self, outcome: Outcome) -> None:
        """Does nothing, since every write closes the file."""

    def _append(self, events: Iterable[Any]) -> None:
        with self._file.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())


def _event(point: Point) -> Any:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in point.values.items()]
    return Event(wall_time=point.time, step=point.step, summary=Summary(value=values))


def _has_scalars(event: Any) -> bool:
    return any(value.HasField("simple_value") for value in event.summary.value)
