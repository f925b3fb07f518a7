"""Stores episodes in a Parquet file. Each row is one episode, with its turns and their credit."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.images import NAME, Images
from counterturn.envs.core.protocol import Constraint

TurnCredit = dict[str, Any]
"""One turn's credit: `{"advantage": ..., "parts": {...}}`, with any `terms`, `details` or `trained: False`."""

IMAGES = "images"
"""The folder beside the files that holds each image once, under its name."""

EXPLANATION = b"explanation"
"""The key, in a file's metadata, of the JSON in which the credit methods explain their parts and terms."""

ROW_GROUP = 32
"""How many episodes `episode_writer` gathers before it writes them. Reading one episode costs about so many."""

JSON_OF_TURN = ("message", "observation", "info", "replies", "scores", "history", "tools", "constraint")
JSON_OF_EPISODE = ("prompt", "tools", "metrics", "origin", "branches")
TURN = pa.struct(
    {name: pa.string() for name in JSON_OF_TURN}
    | {name: pa.int32() for name in ("kept", "first_version", "last_version", "hidden", "guidance_tokens")}
    | {name: pa.list_(pa.int32()) for name in ("suffix", "action", "bridge")}
    | {"guidance": pa.string(), "grammar": pa.string(), "cut": pa.bool_(), "trained": pa.bool_()}
    | {"logprobs": pa.list_(pa.float32()), "images": pa.list_(pa.string()), "reward": pa.float64()}
    | {"advantage": pa.float64(), "parts": pa.map_(pa.string(), pa.float64()), "details": pa.string()}
    | {"terms": pa.map_(pa.string(), pa.float64())}
)
SCHEMA = pa.schema(
    {name: pa.int64() for name in ("step", "group", "episode", "task", "seed")}
    | {"reward": pa.float64(), "success": pa.bool_(), "end": pa.string(), "cause": pa.string()}
    | {name: pa.string() for name in (*JSON_OF_EPISODE, "cue", "gold_answer", "part")}
    | {"rerendered": pa.bool_(), "images": pa.list_(pa.string()), "turns": pa.list_(TURN)}
)


def write_episodes(
    path: Path,
    step: int,
    groups: Sequence[tuple[Group, list[list[TurnCredit]]]],
    explanation: Sequence[dict[str, Any]] = (),
) -> None:
    """Writes a step's groups to a Parquet file atomically, and their images to the folder beside it.

    Each group comes with the credit of each episode's turns, which for a failed episode is an empty list.
    `explanation` is what the methods say about that credit.
    """
    rows = [row for group, credits in groups for row in _rows(step, group, credits)]
    for group, _ in groups:
        for episode in group.episodes:
            _write_images(path.with_name(IMAGES), episode.images, writer=path.stem)
    partial = path.with_name(f".{path.name}")
    schema = SCHEMA.with_metadata({EXPLANATION: json.dumps(explanation)})
    pq.write_table(pa.Table.from_pylist(rows, schema), partial, compression="zstd")
    partial.replace(path)


@contextmanager
def episode_writer(path: Path, step: int) -> Iterator[Callable[[Group], None]]:
    """Yields a function that adds a group without credit to a Parquet file, and holds few episodes in memory.

    The file appears when the block ends without an error.
    """
    partial = path.with_name(f".{path.name}")
    rows: list[dict[str, Any]] = []

    def add(group: Group) -> None:
        for episode in group.episodes:
            _write_images(path.with_name(IMAGES), episode.images, writer=path.stem)
        rows.extend(_rows(step, group, [[] for _ in group.episodes]))
        if len(rows) >= ROW_GROUP:
            writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
            rows.clear()

    try:
        with pq.ParquetWriter(partial, SCHEMA, compression="zstd") as writer:
            yield add
            if rows:
                writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_episodes(
    path: Path, with_images: bool = True, only: Collection[int] | None = None
) -> Iterator[tuple[Group, list[list[TurnCredit]]]]:
    """Yields the groups and credit that `write_episodes` was given, or `only` the groups of these ids."""
    table = _read_table(path, only=only)
    for (identity, task, seed, part), rows in itertools.groupby(table.to_pylist(), _group_of):
        episodes = []
        credits = []
        read = functools.cache(functools.partial(_read_image, path.with_name(IMAGES)))
        for row in rows:
            turns = [_decode(Turn, turn, JSON_OF_TURN) for turn in row["turns"]]
            images = {name: read(name) for name in row.get("images", ())} if with_images else {}
            episodes.append(Episode.of(_decode(Episode, row | {"turns": turns, "images": images}, JSON_OF_EPISODE)))
            credits.append([_decode_credit(turn) for turn in row["turns"] if turn["advantage"] is not None])
        yield Group(episodes=episodes, id=identity, task=task, seed=seed, part=part), credits


def read_explanation(path: Path) -> list[dict[str, Any]]:
    """Returns the explanation that `write_episodes` was given. An older file has none."""
    return list(json.loads((_read_table(path, []).schema.metadata or {}).get(EXPLANATION, "[]")))


def read_columns(
    path: Path, names: Sequence[str], of_turns: Sequence[str] = (), only: Collection[int] | None = None
) -> list[dict[str, Any]]:
    """Returns the rows undecoded, with only these columns and these fields of each turn. An older file lacks some.

    With `only`, it returns the rows of the groups of these ids, and `names` must include `group`.
    """
    columns = [*names, *(f"turns.list.element.{name}" for name in of_turns)]
    rows: list[dict[str, Any]] = _read_table(path, columns, only).to_pylist()
    return rows


def _read_table(path: Path, columns: list[str] | None = None, only: Collection[int] | None = None) -> pa.Table:
    """Reads some columns of a file. With `only`, it skips the row groups that hold none of these groups."""
    try:
        with pq.ParquetFile(path) as file:
            require(
                {"group", "episode", "turns"} <= set(file.schema_arrow.names), f"{path} holds no episodes of a run."
            )
            if only is None:
                return file.read(columns)
            identities = (file.read_row_group(at, ["group"])["group"].to_pylist() for at in range(file.num_row_groups))
            wanted = [at for at, held in enumerate(identities) if any(identity in only for identity in held)]
            table = file.read_row_groups(wanted, columns)
            return table.filter(pa.array([identity in only for identity in table["group"].to_pylist()], pa.bool_()))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read the episodes in {path}: {error}") from error


def _rows(step: int, group: Group, credits: list[list[TurnCredit]]) -> list[dict[str, Any]]:
    return [
        _encode(episode, JSON_OF_EPISODE)
        | {"step": step, "group": group.id, "episode": index, "task": group.task, "seed": group.seed}
        | {
            "part": group.part,
            "images": list(episode.images),
            "turns": [
                _encode(turn, JSON_OF_TURN) | (_encode_credit(credit[number]) if credit else {})
                for number, turn in enumerate(episode.turns)
            ],
        }
        for index, (episode, credit) in enumerate(zip(group.episodes, credits, strict=True))
    ]


def _group_of(row: dict[str, Any]) -> tuple[int, int, int, str]:
    return row["group"], row["task"], row["seed"], row.get("part", "")


def _write_images(folder: Path, images: Images, writer: str) -> None:
    """Writes the images that the folder lacks. Two ranks may write one at once, so each has a separate partial file."""
    for name, image in images.items():
        if not (folder / name).exists():
            folder.mkdir(exist_ok=True)
            with (partial := folder / f".{writer}").open("wb") as file:
                file.write(image)
                file.flush()
                os.fsync(file.fileno())  # A later step that finds the name does not write it again.
            partial.replace(folder / name)


def _read_image(folder: Path, name: str) -> bytes:
    if not (NAME.fullmatch(name) and (folder / name).is_file()):
        raise InputError(f"The episodes show the image {name}, and {folder} does not hold it.")
    return (folder / name).read_bytes()


def _encode_credit(credit: TurnCredit) -> dict[str, Any]:
    return credit | {"details": json.dumps(credit["details"], ensure_ascii=False) if "details" in credit else None}


def _decode_credit(turn: dict[str, Any]) -> TurnCredit:
    details = {"details": json.loads(turn["details"])} if turn.get("details") else {}
    untrained = {} if turn.get("trained", True) else {"trained": False}
    terms = {"terms": dict(turn["terms"])} if turn.get("terms") else {}
    return {"advantage": turn["advantage"], "parts": dict(turn["parts"])} | terms | details | untrained


def _encode(record: Episode | Turn, as_json: tuple[str, ...]) -> dict[str, Any]:
    fields = vars(record)
    return fields | {name: json.dumps(fields[name], ensure_ascii=False, default=_stored) for name in as_json}


def _stored(record: Episode | Turn | Constraint) -> dict[str, Any]:
    """Returns the fields of a record within a column of JSON, without the sampler's experts and top tokens."""
    return {name: value for name, value in vars(record).items() if name not in ("routes", "top_ids", "top_logprobs")}


def _decode(kind: type[Any], row: dict[str, Any], as_json: tuple[str, ...]) -> dict[str, Any]:
    names = (name for name in kind.__dataclass_fields__ if name in row)
    return {name: json.loads(row[name]) if name in as_json else row[name] for name in names}
