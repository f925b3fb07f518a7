"""Reads CSV, Parquet, JSON Lines or a JSON list, one record at a time."""

import csv
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from counterturn.envs.errors import InputError, require, suggest
from counterturn.envs.files import LONGEST_LINE, Record, json_objects, lines_of, open_text

Records = Iterator[tuple[str, Record]]
"""Each after the words that name its place in a message."""

SEPARATED = (".csv", ".tsv")
TABLES = (*SEPARATED, ".json", ".jsonl", ".ndjson", ".parquet")
MOST_PARQUET_ROWS = 20_000_000
"""Its size says little, since it is compressed."""
NO_TITLE = " The first line must name the columns, with no title above it and no notes below the rows."


def read_records(path: Path, columns: Sequence[str] = ()) -> Records:
    """The named columns, or all, under the file's own spelling. Empty rows are passed over."""
    require(path.exists(), f"Cannot read {path}: No such file or directory.")
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    require(suffix in TABLES, f"{path} is not a table. Give a file that ends in {', '.join(TABLES)}.")
    read = _parquet if suffix == ".parquet" else _csv if suffix in SEPARATED else _json
    return ((where, record) for where, record in read(path, columns) if not all(map(is_empty, record.values())))


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """The same whatever a name's case, spaces and underscores. Empty for the row index that a data frame adds."""
    return "" if name.startswith("__index_level_") else "".join(name.casefold().replace("_", " ").split())


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def choose_columns(names: Sequence[str], wanted: Sequence[str], source: object, advice: str = "") -> list[int]:
    """The places of the wanted columns, or of all that have a name."""
    keys = [column_key(name) for name in names]
    places, counts = {key: place for place, key in enumerate(keys) if key}, Counter(keys)
    for name in wanted:
        if column_key(name) not in places:
            raise InputError(f"{source} has no column {name!r}. {suggest(name, names):.500}{advice}")
    chosen = list(dict.fromkeys(places[key] for key in map(column_key, wanted or names) if key))
    for place in chosen:
        require(counts[keys[place]] == 1, f"{source} has more than one column named {names[place]!r}.")
    return chosen


def _csv(path: Path, wanted: Sequence[str]) -> Records:
    csv.field_size_limit(LONGEST_LINE)
    with open_text(path) as file:
        head = list(itertools.islice(filter(str.strip, lines_of(file)), 20))
        file.seek(0)
        separator = max(",;\t|", key=lambda own: _fit(head, own))
        reader = csv.reader(lines_of(file), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            rows = filter(_is_filled, reader)
            header = [name.strip() for name in next(rows, [])]
            while header and not header[-1]:
                header.pop()
            chosen = choose_columns(header, wanted, path, NO_TITLE) if header else []
            # Before the first name stands a data frame's index, or a sheet's margin. A later gap may be a title's.
            gaps = (
                []
                if wanted
                else [place for place, name in enumerate(header) if not name and place > min(chosen, default=0)]
            )
            for row in rows:
                where = f"{path}, line {reader.line_num}"
                if len(row) < len(header) or _is_filled(row[len(header) :]):
                    raise InputError(f"{where} has {len(row)} cells, but the header has {len(header)}.{NO_TITLE}")
                if gaps and _is_filled([row[place] for place in gaps]):
                    raise InputError(f"{where} has a value in a column with no name.{NO_TITLE}")
                yield where, {header[place]: row[place].strip() for place in chosen}
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from error


def _fit(head: list[str], separator: str) -> tuple[bool, int, bool]:
    """Whether it cuts the first row into as many cells as the header, how many those are, and whether it cuts all rows.

    A title holds no separator, and by the last of these it does not make the table below it read as a single column.
    """
    rows = filter(_is_filled, csv.reader(head, delimiter=separator, skipinitialspace=True))
    try:
        first, *rest = list(map(len, rows)) or [0]
    except csv.Error:
        first, rest = 0, []
    return first > 1 and rest[:1] == [first], first, all(width > 1 for width in rest)


def _is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _json(path: Path, wanted: Sequence[str]) -> Records:
    seen: dict[str, None] = {}

    @functools.lru_cache(256)
    def kept(names: tuple[str, ...]) -> list[str]:
        seen.update(dict.fromkeys(names))
        used = [name for name in names if not keys or column_key(name) in keys]
        return [used[place] for place in choose_columns(used, (), path)]

    keys = set(map(column_key, wanted))
    for where, record in json_objects(path):
        yield where, {name: record[name] for name in kept(tuple(record))}
    choose_columns(list({column_key(name): name for name in seen}.values()), wanted if seen else (), path)


def _parquet(path: Path, wanted: Sequence[str]) -> Records:
    """A folder stands for the Parquet files anywhere in it, as the Hugging Face Hub keeps a data set."""
    import pyarrow as pa  # Here, since an environment's own interpreter may lack it.
    import pyarrow.parquet as pq

    inside = (own for own in sorted(path.rglob("*.parquet")) if "/." not in f"/{own.relative_to(path)}")
    shards = list(inside) if path.is_dir() else [path]
    require(shards, f"{path} is a folder with no Parquet file in it. Name the table's own file.")
    rows = 0
    try:
        for shard in shards:
            rows += pq.read_metadata(shard).num_rows
        require(rows <= MOST_PARQUET_ROWS, f"{path} has {rows:,} rows, over the limit of {MOST_PARQUET_ROWS:,}.")
        for shard in shards:
            with pq.ParquetFile(shard) as file:
                names = file.schema_arrow.names
                wanted = [names[place] for place in choose_columns(names, wanted, shard)]
                records = (record for batch in file.iter_batches(4096, columns=wanted) for record in batch.to_pylist())
                yield from ((f"{shard}, row {number}", record) for number, record in enumerate(records, 1))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"Cannot read {shard} as Parquet: {error}") from error
