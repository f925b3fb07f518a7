"""Reads a gym's tasks and splits them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from counterturn.envs.benchmarks.usergym.game import Game
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.data_sets import find_data_files
from counterturn.envs.data.files import Record, json_objects, read_json
from counterturn.envs.data.splits import split_by_content


@dataclass(frozen=True)
class Tasks:
    """Holds a gym's tasks, and the task numbers of each split."""

    records: list[Record]
    splits: Mapping[Split, list[int]]


@shared
def load_tasks(game: type[Game], paths: tuple[Path, ...], holdout: float | None) -> Tasks:
    """Reads and validates a gym's tasks. If `holdout` is None, they get UserRL's own splits."""
    found = {file: split for path in paths for file, split in find_data_files(path).items()}
    files = [_read(game, path) for path in found]
    records = [record for file in files for record in file]
    identities = [" ".join(str(record[game.identity]).casefold().split()) for record in records]
    splits: list[str]
    if holdout is None:
        splits = [split or "" for split in game.official_splits([len(file) for file in files])]
    else:
        splits = [split for file, split in zip(files, found.values(), strict=True) for _ in file]
    return Tasks(
        records, {split: split_by_content(identities, split, holdout or 0, splits) for split in get_args(Split)}
    )


def _read(game: type[Game], path: Path) -> list[Record]:
    found = list(json_objects(path)) if path.suffix.lower() == ".jsonl" else _json_records(path)
    records: list[Record] = []
    for where, record in found:
        # Turtle's file marks the stories that its authors rejected.
        if record.get("judgment", "Yes") == "Yes":
            for key, kind in game.fields.items():
                fits = isinstance(record.get(key), kind) and record[key] not in ("", [])
                require(fits, f"{where} has no usable {key!r}. The {game.name} gym needs {', '.join(game.fields)}.")
            flaw = game.flaw(record)
            require(not flaw, f"{where}: {flaw}")
            records.append({"id": str(len(records))} | record)
    require(records, f"{path} has no tasks.")
    return records


def _json_records(path: Path) -> list[tuple[str, Record]]:
    data = read_json(path)
    items = list(data.values()) if isinstance(data, dict) else data
    require(
        isinstance(items, list) and all(isinstance(item, dict) for item in items),
        f"{path} must hold a list of tasks, or an object of tasks by their id. JSON Lines must end in .jsonl.",
    )
    if isinstance(data, dict):
        items = [item | {"id": key} for key, item in data.items()]
    return [(f"{path}, task {number}", item) for number, item in enumerate(items)]
