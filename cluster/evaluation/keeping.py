"""Keeps an evaluation's episodes: in the folder of the run that it is part of, or in a folder of its own."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from counterturn.cluster.config.loader import Table
from counterturn.cluster.config.parse import names_url, parse_recipe, recipe_table
from counterturn.cluster.store.atomic import PARTIAL, flush, locked, write_file
from counterturn.cluster.store.earlier_defaults import DEFAULTS
from counterturn.cluster.store.opening import package_versions
from counterturn.cluster.store.run_folder import FORMAT, RunFolder
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require
from counterturn.envs.data.store import episode_writer

logger = logging.getLogger(__name__)

Keep = Callable[[bytes], None]
"""Takes one packed group of held-out episodes."""
Result = dict[str, Any]

RESULT_FILE = "result.json"
LOCK = f"{PARTIAL}-evaluation"
"""The folder of the lock that `eval --out` holds. One that is left behind marks what a killed evaluation wrote."""


@contextmanager
def keeping(run: RunFolder, step: int) -> Iterator[Keep]:
    """Yields the function that stores the groups of a step's evaluation. An evaluation cut short leaves no file."""
    run.evaluations.mkdir(exist_ok=True)
    with episode_writer(run.evaluation_file(step), step) as add:
        yield lambda payload: add(Group.unpack(payload))


@contextmanager
def keeping_if_possible(run: RunFolder, step: int) -> Iterator[Keep]:
    """As `keeping`, but a file that cannot be written is dropped with a warning, so that the run goes on."""
    keep: Keep | None = None

    @contextmanager
    def writing() -> Iterator[None]:
        nonlocal keep
        try:
            yield
        except OSError as error:
            keep = None
            with suppress(OSError):  # This removes the partial file at once, since the disk may be full.
                stack.__exit__(type(error), error, error.__traceback__)
            logger.warning(f"The held-out episodes of step {step} are scored, but not kept: {error}")

    def try_to_keep(payload: bytes) -> None:
        with writing():
            if keep:
                keep(payload)

    with ExitStack() as stack:
        with writing():
            keep = stack.enter_context(keeping(run, step))
        yield try_to_keep
        with writing():
            stack.close()


def kept_in(
    out: Path | None, table: Table, evaluate: Callable[[Keep | None], Result], demonstrator: bool = False
) -> Result:
    """Returns the result of `evaluate`, and with `out` writes it there, with the recipe and the episodes.

    The folder then has the form of a run's with one step. An evaluation that fails leaves it empty.
    """
    if out is None:
        return evaluate(None)
    stored = _stored(table)
    model = stored["model"]
    player = "the demonstrator" if demonstrator else model["name"] if names_url(table) else model["path"]
    checkpoint = re.search(r"(?:^|/)checkpoints/step-(\d{6,})$", player)
    step = int(checkpoint[1]) if checkpoint else 0
    with _new(RunFolder(out)) as run:
        with keeping(run, step) as keep:
            result = evaluate(keep)
        flush(run.evaluation_files())
        counts = {"episodes": result["episodes"]} | {f"{end}_episodes": result[end] for end in ("failed", "forfeited")}
        means = {name: value for name, value in result.items() if isinstance(value, float)}
        line = {"step": step} | {f"eval_{name}": value for name, value in (means | counts).items()}
        write_file(run.metrics, json.dumps(line) + "\n")
        write_file(run.path / RESULT_FILE, json.dumps(result, indent=2))
        write_file(run.path / "recipe.toml", tomli_w.dumps(stored))
        header = {"format": FORMAT, "command": "eval", "packages": package_versions(), "defaults": DEFAULTS}
        run.write_header(header | {"player": player})
    return result


def _stored(table: Table) -> Table:
    """Returns every key of the evaluated recipe with its value."""
    if not names_url(table):
        return recipe_table(parse_recipe(table))
    require(table["model"].get("name"), "With model.url, set model.name to the name that the server knows it by.")
    server = json.loads(json.dumps(table["model"], default=str))
    return recipe_table(parse_recipe(table | {"model": {}})) | {"model": server}


@contextmanager
def _new(run: RunFolder) -> Iterator[RunFolder]:
    """Locks a folder that is new or empty, and takes back what the block has written there if it fails."""

    def clear() -> None:
        shutil.rmtree(run.evaluations, ignore_errors=True)
        for name in (run.metrics.name, RESULT_FILE, "recipe.toml"):
            (run.path / name).unlink(missing_ok=True)

    def require_unused() -> None:
        names = {path.name for path in run.path.iterdir()} if run.path.is_dir() else {run.path.name}
        is_free = not (run.path.exists() and names) or (LOCK in names and "run.json" not in names)
        require(is_free, f"{run.path} exists and is not an empty folder. Choose another --out.")

    require_unused()
    with locked(run.path / LOCK, f"Another process is evaluating into {run.path}."):
        try:
            require_unused()  # Another evaluation may have ended meanwhile.
            clear()
            yield run
        finally:
            if not (run.path / "run.json").exists():
                clear()
            shutil.rmtree(run.path / LOCK, ignore_errors=True)
