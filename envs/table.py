"""A file's records as a table of text cells."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.errors import require
from counterturn.envs.records import choose_columns, column_key, is_empty, read_records
from counterturn.envs.speech import storable

Row = tuple[str, ...]


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: list[Row]

    def select(self, wanted: Sequence[str], source: object) -> "Table":
        chosen = choose_columns(self.columns, wanted, source)
        columns, *rows = (tuple(row[place] for place in chosen) for row in (self.columns, *self.rows))
        return Table(columns, rows)


def read_table(path: Path, columns: Sequence[str] = ()) -> Table:
    """The named columns, or all. Only those are held, and a text that many cells share is held once."""
    keys = dict.fromkeys(map(column_key, columns))
    spellings: dict[str, str] = {}
    rows = []
    for _, record in read_records(path, columns):
        cells = {}
        for name, value in record.items():
            key = column_key(name)
            cells[key] = sys.intern(one_line(value))
            if key not in spellings:
                keys[key], spellings[key] = None, one_line(name)
        rows.append(tuple([cells.get(key, "") for key in keys]))
    require(rows, f"{path} has no rows.")
    names = tuple(spellings.get(key, key) for key in keys)
    # A column of JSON Lines may first appear in a late row.
    return Table(names, [row + ("",) * (len(names) - len(row)) for row in rows])


def cell_text(value: Any) -> str:
    """The same from each file format."""
    if is_empty(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)
    return storable(text).strip()


def one_line(value: Any) -> str:
    return " ".join(cell_text(value).split())
