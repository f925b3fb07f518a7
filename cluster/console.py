"""Sends log records and the progress bar to standard error, which leaves standard output to results.

Every module logs under the `counterturn` logger: progress at INFO, and problems at WARNING or ERROR.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

logger = logging.getLogger(__name__)

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

SHOWN = ("reward", "success", "turns", "entropy")
"""The metrics that are shown for each step."""


class _ConsoleHandler(logging.Handler):
    """Prints log records above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_progress_bar", False):
            return
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        console.print(Text.assemble((label, "bold yellow"), self.format(record)))


class _FileHandler(logging.FileHandler):
    """Appends log records to a file, and drops those that the disk does not take.

    A run reports a full disk in one message when its own files fail. Logging would add a traceback for each record.
    """

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def log_to_console() -> None:
    """Shows the `counterturn` logger's records on standard error, unless the caller has given it a handler.

    Either way the logger's level becomes INFO, unless the caller has set one.
    """
    package = logging.getLogger("counterturn")
    package.setLevel(package.level or logging.INFO)
    if not package.handlers:
        package.addHandler(_ConsoleHandler())
        package.propagate = False  # A handler on the root logger would print each record again.


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Also appends the `counterturn` logger's records to a file, with their times and levels."""
    log_to_console()  # Otherwise the file would be the only handler, and warnings would no longer be shown.
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("counterturn")
    package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)
        handler.close()


class Display:
    """Reports training progress as a log record for each step, and as a live bar on a terminal."""

    def __init__(self, progress: Progress, steps: int, done: int) -> None:
        self._progress = progress
        self._steps = steps
        self._task = progress.add_task("starting", total=steps, completed=done, numbers="")

    def stage(self, name: str) -> None:
        """Shows beside the bar what the run is doing now."""
        self._progress.update(self._task, description=name)

    def show(self, line: dict[str, Any]) -> None:
        """Reports a step's line of `metrics.jsonl`, with its held-out evaluation if it has one."""
        step = line["step"]
        names = SHOWN if "reward" in line else ("loss",)
        numbers = "  ".join(f"{name} {line[name]:.3f}" for name in names if line.get(name) is not None)
        self._progress.update(self._task, completed=step, numbers=numbers)
        if numbers:
            logger.info(f"step {step}/{self._steps}  {numbers}", extra={"on_progress_bar": not self._progress.disable})
        if "eval_success" in line:
            # There is no mean of turns if every episode failed.
            turns = f"  turns {line['eval_turns']:.2f}" if "eval_turns" in line else ""
            held_out = f"success {line['eval_success']:.3f}{turns}"
            logger.info(f"step {step}/{self._steps}  held out, {line['eval_episodes']} episodes: {held_out}")


@contextmanager
def displaying(steps: int, done: int = 0, live: bool = True) -> Iterator[Display]:
    """Yields the display of a run that has finished `done` of `steps`. Its bar needs a terminal and `live`."""
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description:<10}"),
        BarColumn(bar_width=20, table_column=Column(no_wrap=True)),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TimeElapsedColumn(table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[numbers]}", table_column=Column()),  # On a narrow terminal, these alone wrap.
    )
    with Progress(
        *columns, console=console, transient=True, disable=not (live and console.is_terminal), refresh_per_second=4
    ) as progress:
        yield Display(progress, steps, done)
