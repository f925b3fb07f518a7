"""Reads a file's records as a table of text cells."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.speech import storable
from counterturn.envs.data.records import SPLIT, DataSet, choose_columns, column_key, is_empty

Row = tuple[str, ...]


@dataclass(frozen=True)
class Table:
    """Holds rows of text cells under their columns' names. Every row has a cell for each column."""

    columns: tuple[str, ...]
    rows: list[Row]
    splits: Sequence[str] = field(default=(), compare=False)
    """The split in which the data set has each row, for `split_by_content`."""

    def select(self, wanted: Sequence[str], source: object) -> "Table":
        """Returns a table of the wanted columns. `source` names the file in error messages."""
        chosen = choose_columns(self.columns, wanted, source)
        columns, *rows = (tuple(row[place] for place in chosen) for row in (self.columns, *self.rows))
        return Table(columns, rows, self.splits)


def read_table(path: Path, columns: Sequence[str] = ()) -> Table:
    """Reads the named columns, or all. Only those are held in memory, and a text that many cells share is held once."""
    keys = dict.fromkeys(map(column_key, columns))
    spellings: dict[str, str] = {}
    texts: dict[str, str] = {}
    rows = []
    data = DataSet(path, columns)
    for where, record in data:
        cells = {}
        for name, value in record.items():
            key = column_key(name)
            try:
                cells[key] = texts.setdefault(text := one_line(value), text)
            except UnicodeDecodeError:
                raise InputError(f"{where} has bytes that are not text in {name}. Choose other columns.") from None
            if key not in spellings:
                keys[key] = None
                spellings[key] = one_line(name)
        rows.append(tuple([cells.get(key, "") for key in keys]))
    require(rows, f"{path} has no rows.")
    names = tuple(spellings.get(key, key) for key in keys)
    # A column of JSON Lines may first appear in a late row.
    table = Table(names, [row + ("",) * (len(names) - len(row)) for row in rows], data.splits)
    unasked = SPLIT not in map(column_key, columns) if columns else data.has_split_column
    if unasked and SPLIT in keys:
        return table.select([name for name in names if column_key(name) != SPLIT], path)
    return table


def cell_text(value: Any) -> str:
    """Returns a value as text that is the same from each file format. Bytes must be UTF-8."""
    value = value.decode() if isinstance(value, bytes) else value
    if is_empty(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    nested = isinstance(value, bool | list | dict)
    return storable(json.dumps(value, ensure_ascii=False, default=cell_text) if nested else str(value)).strip()


def one_line(value: Any) -> str:
    """Returns a value as `cell_text` does, with each run of whitespace as one space."""
    return " ".join(cell_text(value).split())
