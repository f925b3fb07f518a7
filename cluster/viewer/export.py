"""Writes the page, with the curves and some of the groups, as one file."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.document import as_json, document
from counterturn.cluster.viewer.groups import Shown, groups_in
from counterturn.cluster.viewer.listing import Filter, files_of, rows_of
from counterturn.cluster.viewer.overview import overview
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.store import IMAGES

MOST_BYTES = 100_000_000


def export(run: RunFolder, wanted: Filter, most: int, file: Path) -> dict[str, Any]:
    """Writes the page with the newest `most` groups that have a matching episode, and returns the file's summary.

    Each group is exported whole, with its images.
    """
    require(not file.exists(), f"{file} exists. Remove it, or choose another --export.")
    about = overview(run)
    size = 0
    groups: list[Shown] = []
    images: dict[str, str] = {}
    for group in _chosen(run, wanted, most):
        new = {name: _data_url(run, name) for name in _images_of(group) - set(images)}
        size += len(as_json(group)) + sum(map(len, new.values()))
        require(
            size <= MOST_BYTES,
            f"An export holds at most {MOST_BYTES // 10**6} MB, and only {len(groups)} of these groups fit. "
            "Give a smaller --groups.",
        )
        groups.append(group)
        images |= new
    choice = " ".join(f"--{name} {value}" for name, value in vars(wanted).items() if value)
    require(groups or not choice, f"No episode in {run.path} passes {choice}.")
    embedded = {"overview": about | {"live": False}, "groups": groups, "images": images, "most": most, "choice": choice}
    html = document(embedded)[0].encode()
    try:
        file.write_bytes(html)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from error
    return {"file": str(file), "groups": len(groups), "most": most, "bytes": len(html)}


def _chosen(run: RunFolder, wanted: Filter, most: int) -> Iterator[Shown]:
    """Yields up to `most` groups that have a matching episode, newest step first."""
    tokens = Tokens(run)
    for path in files_of(run, wanted.steps()):
        if identities := list(dict.fromkeys(int(row["group"]) for row in rows_of(path, wanted)))[:most]:
            yield from groups_in(path, identities, tokens)
        if not (most := most - len(identities)):
            return


def _images_of(group: Shown) -> set[str]:
    turns = [turn for episode in group["episodes"] for turn in episode["turns"]]
    turns += [forked for turn in turns for branch in turn["branches"] for forked in branch["turns"]]
    messages = [message for episode in group["episodes"] for message in episode["prompt"]]
    messages += [message for turn in turns for message in (turn["action"], *turn["observation"])]
    return {name for message in messages for name in message["images"]}


def _data_url(run: RunFolder, name: str) -> str:
    """Returns an image as a data URL, or an empty string if it is missing. The page then shows its name."""
    path = run.path / "episodes" / IMAGES / name
    return (
        f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}" if path.is_file() else ""
    )
