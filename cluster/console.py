"""What a person sees in the terminal. It goes to standard error, which leaves standard output to results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

logger = logging.getLogger(__name__)

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

SHOWN = ("reward", "success", "turns", "entropy")


class _ConsoleHandler(logging.Handler):
    """Prints log records above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        console.print(Text.assemble((label, "bold yellow"), record.getMessage()))


def log_to_console() -> None:
    """Shows the `counterturn` logger's records on standard error, unless the caller has given it a handler."""
    package = logging.getLogger("counterturn")
    if not package.handlers:
        package.addHandler(_ConsoleHandler())
        package.setLevel(package.level or logging.INFO)
        package.propagate = False


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Also appends the `counterturn` logger's records to a file, with their times and levels."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("counterturn")
    package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)
        handler.close()


class Display:
    """A live bar on a terminal, and a line for every step in a log."""

    def __init__(self, progress: Progress, steps: int, done: int) -> None:
        self._progress, self._steps = progress, steps
        self._task = progress.add_task("starting", total=steps, completed=done, numbers="")

    def stage(self, name: str) -> None:
        self._progress.update(self._task, description=name)

    def show(self, line: dict[str, Any]) -> None:
        step, names = line["step"], SHOWN if "reward" in line else ("loss",)
        numbers = "  ".join(f"{name} {line[name]:.3f}" for name in names if line.get(name) is not None)
        self._progress.update(self._task, completed=step, numbers=numbers)
        if numbers and self._progress.disable:
            logger.info(f"step {step}/{self._steps}  {numbers}")
        if "eval_success" in line:
            turns = (
                f"  turns {line['eval_turns']:.2f}" if "eval_turns" in line else ""
            )  # Every episode may have failed.
            held_out = f"success {line['eval_success']:.3f}{turns}"
            logger.info(f"step {step}/{self._steps}  held out, {line['eval_episodes']} episodes: {held_out}")


@contextmanager
def displaying(steps: int, done: int = 0, live: bool = True) -> Iterator[Display]:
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
