"""What a person sees in the terminal. It goes to standard error, which leaves standard output to results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

SHOWN = ("reward", "success", "turns", "entropy")


def warn(message: str) -> None:
    console.print(Text.assemble(("Warning: ", "bold yellow"), message))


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
            console.print(f"step {step}/{self._steps}  {numbers}")
        if "eval_success" in line:
            turns = (
                f"  turns {line['eval_turns']:.2f}" if "eval_turns" in line else ""
            )  # Every episode may have failed.
            held_out = f"success {line['eval_success']:.3f}{turns}"
            console.print(f"step {step}/{self._steps}  held out, {line['eval_episodes']} episodes: {held_out}")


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
