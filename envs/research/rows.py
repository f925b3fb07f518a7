"""Finds the file of questions, and reads its rows as text."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from counterturn.envs.errors import InputError, require
from counterturn.envs.files import json_lines, open_text, parse_json
from counterturn.envs.research.corpus import TABLES
from counterturn.envs.table import read_table


def find_table(data: Path) -> Path:
    """In a folder: GAIA's metadata, whose attachments may be tables too, or the only table, or else Parquet shards."""
    require(data.exists(), f"env.data={data} does not exist.")
    found = sorted(path for path in data.glob("[!.]*") if path.suffix.lower() in TABLES)
    found = [path for path in found if path.stem == "metadata"][:1] or found
    require(
        len(found) < 2 or all(path.suffix == ".parquet" for path in found),
        f"{data} has several tables: {', '.join(path.name for path in found[:5])}. Name one of them in env.data.",
    )
    return found[0] if len(found) == 1 else data


def read_rows(path: Path) -> list[dict[str, str]]:
    """Every row has every column, named in lower case with no spaces or underscores."""
    records = [record for record in _records(path) if any(record.values())]
    require(records, f"{path} has no rows.")
    keys = {name: "".join(name.casefold().replace("_", " ").split()) for record in records for name in record}
    empty = dict.fromkeys(keys.values(), "")
    return [empty | {keys[name]: _cell(value) for name, value in record.items()} for record in records]


def _records(path: Path) -> list[dict[str, Any]]:
    """`read_table` makes one line of each cell, which would spoil the tables and lists in GAIA's questions."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return [record for _, record in json_lines(path)]
        case ".parquet":
            try:
                return list(pq.read_table(path).to_pylist())
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot read {path} as Parquet: {error}") from error
        case ".json":
            with open_text(path) as file:
                records = parse_json(file.read(), str(path))
            listed = isinstance(records, list) and all(isinstance(own, dict) for own in records)
            require(listed, f"{path} must hold a JSON list of objects.")
            return list(records)
    table = read_table(path)
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]


def _cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
    return text.encode(errors="replace").decode().strip()
