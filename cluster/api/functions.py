"""Offers `train`, `eval` and `credit` as Python functions. Each imports torch only when it is called."""

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from counterturn.cluster.config.loader import Table, read_recipe, with_overrides
from counterturn.cluster.config.overrides import Keys, as_arguments
from counterturn.cluster.console import log_to_console
from counterturn.cluster.signals import on_own_thread, stop_if_interrupted
from counterturn.envs.core.errors import InputError, require

T = TypeVar("T")
PathArgument = str | os.PathLike[str]

_RUNNING = threading.Lock()
"""Allows one run at a time, since a run starts Ray and sets environment variables for the whole process."""


def train(
    recipe: PathArgument | Mapping[str, Any],
    overrides: Keys = (),
    *,
    out: PathArgument,
    address: str | None = None,
    debug: bool = False,
) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and returns its summary.

    >>> summary = train("demo", {"steps": 4, "credit.method": "grpo"}, out="runs/first")
    """
    from counterturn.cluster.api import launch

    table = _table(recipe, as_arguments(overrides))
    _require_importable(table, debug)
    return _exclusively(lambda: launch.train(table, Path(out), address, debug))


def evaluate(
    recipe: PathArgument | Mapping[str, Any],
    overrides: Keys = (),
    *,
    checkpoint: str | int | None = None,
    demonstrator: bool = False,
    out: PathArgument | None = None,
    address: str | None = None,
    debug: bool = False,
) -> dict[str, Any]:
    """Evaluates a recipe's model on held-out tasks, or a checkpoint if `recipe` is a run's folder.

    With `out`, it keeps the episodes in that new folder.
    """
    from counterturn.cluster.api import launch
    from counterturn.cluster.config.parse import names_url
    from counterturn.cluster.store.export import evaluated_table

    choice = None if checkpoint is None else str(checkpoint)
    if isinstance(recipe, Mapping):
        require(choice is None, "checkpoint needs a run's folder in place of the recipe.")
        table = _table(recipe, as_arguments(overrides))
    else:
        table = evaluated_table(os.fspath(recipe), as_arguments(overrides), choice)
    _require_importable(table, debug or demonstrator or names_url(table))
    folder = None if out is None else Path(out)
    return _exclusively(lambda: launch.evaluate(table, choice, demonstrator, address, debug, folder))


def score(source: PathArgument | Iterable[Mapping[str, Any]], overrides: Keys = ()) -> list[dict[str, Any]]:
    """Returns the credit of each episode in a transcript file, a run's folder, or transcripts in memory."""
    if isinstance(source, str | os.PathLike):
        return _credit(Path(source), as_arguments(overrides))
    require(not isinstance(source, Mapping), "score takes a list of transcripts, and got one alone.")
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for number, transcript in enumerate(source, 1):
            try:
                print(json.dumps(transcript, default=_plain), file=file)
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"Transcript {number} is not JSON data: {error}") from error
        file.flush()
        try:
            return _credit(Path(file.name), as_arguments(overrides))
        except InputError as error:
            raise InputError(str(error).replace(file.name, "the list")) from None


def _plain(value: Any) -> Any:
    """Converts NumPy's numbers and arrays, which a data frame's rows hold, to values that JSON can encode."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds {value!r:.60}.")
    return value.tolist()


def _credit(source: Path, arguments: Sequence[str]) -> list[dict[str, Any]]:
    from counterturn.cluster.evaluation.offline_credit import credit_lines

    def lines() -> list[dict[str, Any]]:
        found = []
        for line in credit_lines(source, arguments):
            stop_if_interrupted()
            found.append(line)
        return found

    return _as_command(lines)


def _table(recipe: PathArgument | Mapping[str, Any], arguments: Sequence[str]) -> Table:
    """Returns the table of a recipe that is given by name, by path or as a dict, with the overrides applied."""
    if not isinstance(recipe, Mapping):
        return with_overrides(read_recipe(os.fspath(recipe)), arguments)
    keys = dict(recipe)
    extended = read_recipe(os.fspath(keys.pop("extends"))) if "extends" in keys else {}
    return with_overrides(with_overrides(extended, as_arguments(keys)), arguments)


def _require_importable(table: Table, in_this_process: bool) -> None:
    """Refuses a class or function from `__main__` if other processes would have to import it."""

    def names(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [name for item in value.values() for name in names(item)]
        return [name for name in str(value).split(",") if name.startswith("__main__:")]

    for name in () if in_this_process else names(table):
        attribute = name.partition(":")[2]
        raise InputError(
            f"{attribute} is defined in the notebook or script itself, which Ray's processes "
            "cannot import. Pass debug=True, or move it to a file (%%writefile mine.py) "
            f"and name it mine.py:{attribute}."
        )


def _exclusively(work: Callable[[], T]) -> T:
    """Runs `work` as this process's only run, and restores the environment variables afterwards."""

    def guarded() -> T:
        require(_RUNNING.acquire(blocking=False), "A run is under way in this process. Start a second in another.")
        try:
            with _restoring_environment():
                return work()
        finally:
            _RUNNING.release()

    return _as_command(guarded)


@contextmanager
def _restoring_environment() -> Iterator[None]:
    """Undoes the block's changes to `os.environ`. It never clears it, since the caller's threads may be reading it."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _as_command(work: Callable[[], T]) -> T:
    """Runs `work` as a command would, with logging and signal handling, and returns its result as JSON data.

    It then unloads the user's modules, so that the next call sees any edits to their files.
    """
    log_to_console()
    known = set(sys.modules)
    try:
        result: T = json.loads(json.dumps(on_own_thread(work)))
        return result
    finally:
        for name in () if _RUNNING.locked() else set(sys.modules) - known:
            if name.startswith("counterturn_user_"):
                del sys.modules[name]
