"""Writes the page, with the curves and some of the groups, as one file."""

import base64
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from counterturn.cluster.experiments.paths import without_folders
from counterturn.cluster.store.atomic import write_file
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.document import as_json, document
from counterturn.cluster.viewer.groups import Shown, groups_in
from counterturn.cluster.viewer.held_out import exported_groups, exported_outcomes
from counterturn.cluster.viewer.listing import Filter, files_of, rows_of
from counterturn.cluster.viewer.overview import overview
from counterturn.cluster.viewer.runs import Runs
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.envs.core.errors import InputError, require

logger = logging.getLogger(__name__)

MOST_BYTES = 100_000_000
POINTS_OF_RUNS = 400
"""About how many points each curve has in an export of several runs."""
ERRORS = {"cause", "headline", "fault", "faults"}
"""The keys of the page's data that hold tracebacks and errors' messages."""


def export(run: RunFolder, wanted: Filter, most: int, file: Path) -> dict[str, Any]:
    """Writes the page with the newest `most` groups that have a matching episode, and returns the file's summary.

    Each group is exported whole, with its images. Held-out groups take the room that is left.
    A damaged file of episodes is left out, and named in the page.
    """
    require(not file.exists(), f"{file} exists. Remove it, or choose another --export.")
    about = overview(run)
    outcomes = exported_outcomes(run, about["evaluations"])
    size = len(as_json(outcomes))
    groups: list[Shown] = []
    images: dict[str, str] = {}
    skipped: dict[str, str] = {}
    for group in _chosen(run, wanted, most, skipped):
        new = {name: _data_url(run, name) for name in _images_of(group) - set(images)}
        size += len(as_json(group)) + sum(map(len, new.values()))
        require(
            size <= MOST_BYTES,
            f"An export holds at most {MOST_BYTES // 10**6} MB, and only {len(groups)} of these groups fit. "
            "Give a smaller --groups.",
        )
        groups.append(group)
        images |= new
    held_out: list[Shown] = []
    for group in exported_groups(run, outcomes, wanted, most, skipped):
        new = {name: _data_url(run, name) for name in _images_of(group) - set(images)}
        if (size := size + len(as_json(group)) + sum(map(len, new.values()))) > MOST_BYTES:
            break
        held_out.append(group)
        images |= new
    choice = " ".join(f"--{name} {value}" for name, value in vars(wanted).items() if value)
    require(
        groups or held_out or not choice,
        " ".join([f"No episode in {run.path} passes {choice}.", *[*skipped.values()][:1]]),
    )
    for name, fault in skipped.items():
        logger.warning(f"The export leaves out {name}. {fault}")
    embedded = {"overview": about | {"live": False}, "groups": groups, "images": images, "most": most, "choice": choice}
    embedded |= {"skipped": list(skipped), "held_out": {"outcomes": outcomes, "groups": held_out}}
    counts = {"groups": len(groups), "held_out": len(held_out), "most": most}
    return _write(file, embedded) | counts | {"skipped": list(skipped)}


def export_runs(runs: Runs, file: Path) -> dict[str, Any]:
    """Writes the page with the curves of several runs and none of their episodes, and returns the file's summary."""
    require(not file.exists(), f"{file} exists. Remove it, or choose another --export.")
    about = runs.overview()
    for fault in about["faults"]:
        logger.warning(f"The export leaves out a run. {fault}")
    size = 0
    metrics = []
    for name in about["metrics"]:
        metrics.append((name, runs.metric(name, POINTS_OF_RUNS)))
        size += len(as_json(metrics[-1]))
        require(size <= MOST_BYTES, f"An export holds at most {MOST_BYTES // 10**6} MB. Give fewer runs.")
    return _write(file, {"overview": about | {"live": False}, "metrics": metrics}) | {"runs": len(about["runs"])}


def _write(file: Path, embedded: Shown) -> dict[str, Any]:
    try:
        write_file(file, document(_anonymous(embedded))[0])
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from error
    return {"file": str(file), "bytes": file.stat().st_size}


def _anonymous(data: Any, is_error: bool = False) -> Any:
    """Returns the page's data without the folders in its errors. What a model or an environment said stays whole."""
    if isinstance(data, dict):
        return {key: _anonymous(value, key in ERRORS) for key, value in data.items()}
    if isinstance(data, list):
        return [_anonymous(item, is_error) for item in data]
    return without_folders(data) if is_error and isinstance(data, str) else data


def _chosen(run: RunFolder, wanted: Filter, most: int, skipped: dict[str, str]) -> Iterator[Shown]:
    """Yields up to `most` groups that have a matching episode, newest step first. Notes damaged files in `skipped`."""
    tokens = Tokens(run)
    for path in files_of(run, wanted.steps()):
        try:
            identities = list(dict.fromkeys(int(row["group"]) for row in rows_of(path, wanted)))[:most]
            groups = list(groups_in(path, identities, tokens)) if identities else []
        except InputError as error:
            if path.exists():  # A file that a resume has just removed is not damaged.
                skipped[path.name] = str(error)
            continue
        yield from groups
        if not (most := most - len(groups)):
            return


def _images_of(group: Shown) -> set[str]:
    turns = [turn for episode in group["episodes"] for turn in episode["turns"]]
    turns += [forked for turn in turns for branch in turn["branches"] for forked in branch["turns"]]
    messages = [message for episode in group["episodes"] for message in episode["prompt"]]
    messages += [message for turn in turns for message in (turn["action"], *turn["observation"])]
    return {name for message in messages for name in message["images"]}


def _data_url(run: RunFolder, name: str) -> str:
    """Returns an image as a data URL, or an empty string if it is missing. The page then shows its name."""
    path = run.image(name)
    return f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}" if path else ""
