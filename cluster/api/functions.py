"""`train`, `eval` and `credit` as Python functions. Each imports torch when it is called."""

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from counterturn.cluster.config.loader import Table, read_recipe, with_overrides
from counterturn.cluster.config.overrides import Keys, as_arguments
from counterturn.cluster.console import log_to_console
from counterturn.cluster.signals import on_own_thread, stop_if_interrupted
from counterturn.envs.core.errors import InputError, require

T = TypeVar("T")
Place = str | os.PathLike[str]

_RUNNING = threading.Lock()
"""A run starts Ray and sets variables, both of which belong to the whole process."""


def train(
    recipe: Place | Mapping[str, Any],
    overrides: Keys = (),
    *,
    out: Place,
    address: str | None = None,
    debug: bool = False,
) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and gives its summary.

    >>> summary = train("demo", {"steps": 4, "credit.method": "grpo"}, out="runs/first")
    """
    from counterturn.cluster.api import launch

    table = _table(recipe, as_arguments(overrides))
    _require_importable(table, debug)
    return _alone(lambda: launch.train(table, Path(out), address, debug))


def evaluate(
    recipe: Place | Mapping[str, Any],
    overrides: Keys = (),
    *,
    checkpoint: str | int | None = None,
    demonstrator: bool = False,
    address: str | None = None,
    debug: bool = False,
) -> dict[str, Any]:
    """Plays held-out tasks with a recipe's model, or with a checkpoint where `recipe` is a run's folder."""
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
    return _alone(lambda: launch.evaluate(table, choice, demonstrator, address, debug))


def score(source: Place | Iterable[Mapping[str, Any]], overrides: Keys = ()) -> list[dict[str, Any]]:
    """The credit of each episode of a transcript file, of a run's folder, or of transcripts in memory."""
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
    """numpy's numbers and arrays, as a data frame's rows hold them."""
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


def _table(recipe: Place | Mapping[str, Any], arguments: Sequence[str]) -> Table:
    if not isinstance(recipe, Mapping):
        return with_overrides(read_recipe(os.fspath(recipe)), arguments)
    keys = dict(recipe)
    extended = read_recipe(os.fspath(keys.pop("extends"))) if "extends" in keys else {}
    return with_overrides(with_overrides(extended, as_arguments(keys)), arguments)


def _require_importable(table: Table, in_this_process: bool) -> None:
    def names(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [name for own in value.values() for name in names(own)]
        return [name for name in str(value).split(",") if name.startswith("__main__:")]

    for name in () if in_this_process else names(table):
        raise InputError(
            f"{(own := name.partition(':')[2])} is defined in the notebook or script itself, which Ray's processes "
            f"cannot import. Pass debug=True, or move it to a file (%%writefile mine.py) and name it mine.py:{own}."
        )


def _alone(work: Callable[[], T]) -> T:
    def guarded() -> T:
        require(_RUNNING.acquire(blocking=False), "A run is under way in this process. Start a second in another.")
        try:
            with mock.patch.dict(os.environ):
                return work()
        finally:
            _RUNNING.release()

    return _as_command(guarded)


def _as_command(work: Callable[[], T]) -> T:
    """A command gives plain data, and forgets the user's files, so that the next one reads them as they are then."""
    log_to_console()
    known = set(sys.modules)
    try:
        result: T = json.loads(json.dumps(on_own_thread(work)))
        return result
    finally:
        for name in () if _RUNNING.locked() else set(sys.modules) - known:
            if name.startswith("counterturn_user_"):
                del sys.modules[name]
