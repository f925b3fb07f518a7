"""Reads a table or a data set one record at a time, from CSV, Parquet, Arrow, JSON Lines or a JSON list."""

import csv
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.reads import note_data
from counterturn.envs.data.data_sets import TABLES, find_data_files, format_of
from counterturn.envs.data.files import LONGEST_LINE, Record, json_objects, lines_of, open_text, parse_json
from counterturn.envs.data.null_padding import ExactObject
from counterturn.envs.data.sheets import NO_TITLE, SUBTOTAL, Row, require_no_total, require_plain_head
from counterturn.envs.data.splits import held_out_split, split_named

Records = Iterator[tuple[str, Record]]
"""An iterator of records, each after its location for error messages."""

SEPARATED = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow")
JSON_TYPE = "extension<arrow.json>"
MOST_PARQUET_ROWS = 20_000_000
"""Parquet is limited by its rows, since the size of a compressed file says little."""
SPLIT = "split"
"""The column that may give each row's split."""


class DataSet:
    """Iterates over the records of a file, a folder or a pattern, and notes the split of each.

    Iterating gives the `columns`, or all, under the file's spelling, and skips empty rows. A `split` column always
    comes too. `needs` are columns that the caller will check for. A file whose ending is no table's is refused, or read
    as `default_format`.
    """

    def __init__(
        self, path: Path, columns: Sequence[str] = (), needs: Sequence[str] = (), default_format: str = ""
    ) -> None:
        self._path = path
        self._columns = columns
        self._names_known = bool(columns or needs)
        self.files = find_data_files(path)
        self._formats = {file: format_of(file) if format_of(file) in TABLES else default_format for file in self.files}
        require(all(self._formats.values()), f"{path} is not a table. Give a file that ends in {', '.join(TABLES)}.")
        self._by_file: list[str] = []
        self._by_column: list[str] = []

    def __iter__(self) -> Records:
        self._by_file, self._by_column = [], []
        rows = sum(_parquet_rows(file) for file, ending in self._formats.items() if ending == ".parquet")
        require(rows <= MOST_PARQUET_ROWS, f"{self._path} has {rows:,} rows, over the limit of {MOST_PARQUET_ROWS:,}.")
        for file, split in self.files.items():
            if self._formats[file] in SEPARATED:
                records = _csv(file, self._columns, self._names_known)
            else:
                records = (_columnar if self._formats[file] in COLUMNAR else _json)(file, self._columns)
            for where, record in records:
                if not all(map(is_empty, record.values())):
                    self._by_file.append(split)
                    self._by_column.append(_split_in(record))
                    yield where, record

    @property
    def has_split_column(self) -> bool:
        """Returns whether the records read so far name both a training split and a held-out one themselves."""
        return "train" in self._by_column and bool(held_out_split(self._by_column))

    @property
    def splits(self) -> list[str]:
        """Returns the split of each record read so far: `train`, `validation`, `test` or an empty string."""
        return self._by_column if self.has_split_column and not held_out_split(self._by_file) else self._by_file


def read_records(path: Path, columns: Sequence[str] = ()) -> Records:
    """Yields the records of a `DataSet`, for a caller that needs no splits."""
    return iter(DataSet(path, columns))


def _split_in(record: Record) -> str:
    """Returns the split that a record names in its `split` column, or as verl does in `extra_info`."""
    column = _split_column(tuple(record))
    extra = record.get("extra_info")
    name = record[column] if column else extra.get(SPLIT) if isinstance(extra, dict) else None
    return split_named(name) if isinstance(name, str) else ""


@functools.lru_cache(256)
def _split_column(names: tuple[str, ...]) -> str:
    return next((name for name in names if column_key(name) == SPLIT), "")


def _with_split(wanted: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    return [*wanted, SPLIT] if wanted and _split_column(tuple(names)) else wanted


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """Returns a column's name without case, spaces and underscores, or "" for the row index that a data frame adds."""
    return "" if name.startswith("__index_level_") else "".join(name.casefold().replace("_", " ").split())


def is_empty(value: object) -> bool:
    """Returns whether a value is None, NaN or blank text."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def choose_columns(names: Sequence[str], wanted: Sequence[str], source: object, advice: str = "") -> list[int]:
    """Returns the indices of the wanted columns, or of all that have a name. Refuses a missing or repeated one."""
    keys = [column_key(name) for name in names]
    places = {key: place for place, key in enumerate(keys) if key}
    counts = Counter(keys)
    for name in wanted:
        if column_key(name) not in places:
            raise InputError(f"{source} has no column {name!r}. {suggest(name, names):.500}{advice}")
    chosen = list(dict.fromkeys(places[key] for key in map(column_key, wanted or names) if key))
    for place in chosen:
        require(counts[keys[place]] == 1, f"{source} has more than one column named {names[place]!r}.")
    return chosen


def _csv(path: Path, wanted: Sequence[str], names_known: bool) -> Records:
    rows = _csv_rows(path)
    if not (top := next(rows, None)):
        return
    header = top[1]
    while not header[-1]:
        header.pop()
    chosen = choose_columns(header, _with_split(wanted, header), path, NO_TITLE)
    # Before the first name stands a data frame's index, or a sheet's margin. A later gap may be a title's.
    gaps = [place for place, name in enumerate(header) if not (wanted or name) and place > min(chosen, default=0)]

    def checked(row: Row) -> Row:
        where, cells = row
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(f"{where} has {len(cells)} cells, but the header has {len(header)}.{NO_TITLE}")
        if gaps and any(cells[place] for place in gaps):
            raise InputError(f"{where} has a value in a column with no name.{NO_TITLE}")
        if len(header) > 1 and cells[: len(header)] == header:
            raise InputError(f"{where} repeats the header. Delete the line.")
        require_no_total(row, SUBTOTAL)
        return row

    head = list(map(checked, itertools.islice(rows, 20)))
    last = deque[Row](maxlen=3)
    require_plain_head(top, head, names_known)
    for row in itertools.chain(head, map(checked, rows)):
        last.append(row)
        yield row[0], {header[place]: row[1][place] for place in chosen}
    for row in last:
        require_no_total(row)


def _csv_rows(path: Path) -> Iterator[Row]:
    """Yields the rows that are not empty, without the space around their cells."""
    csv.field_size_limit(LONGEST_LINE)
    with open_text(path) as file:
        head = list(itertools.islice(filter(str.strip, lines_of(file)), 20))
        file.seek(0)
        separator = max(",;\t|", key=lambda candidate: _fit(head, candidate))
        name = str(path)
        reader = csv.reader(lines_of(file), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    yield f"{name}, line {reader.line_num}", cells
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from error


def _fit(head: list[str], separator: str) -> tuple[bool, int, bool]:
    """Returns a sort key for how well a separator fits the first lines of a file.

    The key has whether it cuts the first row into as many cells as the header, how many those are, and whether it cuts
    all rows. A title holds no separator, and the last part keeps the table below one from being read as one column.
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
        used = [name for name in names if not keys or column_key(name) in (*keys, SPLIT)]
        return [used[place] for place in choose_columns(used, (), path)]

    keys = set(map(column_key, wanted))
    for where, record in json_objects(path):
        yield where, {name: record[name] for name in kept(tuple(record))}
    choose_columns(list({column_key(name): name for name in seen}.values()), wanted if seen else (), path)


def _parquet_rows(path: Path) -> int:
    import pyarrow.parquet as pq  # Here, since an environment's own interpreter may lack it.

    with _reading_columnar(path):
        rows: int = pq.read_metadata(path).num_rows
    return rows


def _columnar(path: Path, wanted: Sequence[str]) -> Records:
    """Reads Parquet, or the Arrow stream that `datasets` writes in `save_to_disk`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    note_data(path)
    is_parquet = format_of(path) == ".parquet"
    with _reading_columnar(path), pq.ParquetFile(path) if is_parquet else pa.ipc.open_stream(path) as file:
        names = (schema := file.schema_arrow if is_parquet else file.schema).names
        chosen = [names[place] for place in choose_columns(names, _with_split(wanted, names), path)]
        batches: Any = (
            file.iter_batches(4096, columns=chosen) if is_parquet else (batch.select(chosen) for batch in file)
        )
        records = (record for batch in batches for record in batch.to_pylist(maps_as_pydicts="strict"))
        with_json = {name: kind for name in chosen if JSON_TYPE in str(kind := schema.field(name).type)}
        for number, record in enumerate(records, 1):
            where = f"{path}, row {number}"
            yield where, record | {name: _parsed(record[name], kind, where) for name, kind in with_json.items()}


def _parsed(value: Any, kind: Any, where: str) -> Any:
    """Parses the parts of a value whose Arrow type is JSON text, as `datasets` stores objects of mixed shapes."""
    if isinstance(value, str) and JSON_TYPE in str(kind):
        return ExactObject(data) if isinstance(data := parse_json(value, where), dict) else data
    if isinstance(value, list):
        return [_parsed(item, kind.value_type, where) for item in value]
    if isinstance(value, dict):
        is_map = hasattr(kind, "item_type")
        return {key: _parsed(item, kind.item_type if is_map else kind[key].type, where) for key, item in value.items()}
    return value


@contextmanager
def _reading_columnar(path: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"Cannot read {path} as {format_of(path)[1:].title()}: {error}") from error
