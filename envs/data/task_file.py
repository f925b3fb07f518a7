"""Reads a user's tasks, one from each record of a file, in the data set's splits or with a holdout by content."""

import base64
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.sharing import shared
from counterturn.envs.core.speech import storable
from counterturn.envs.data.files import Record
from counterturn.envs.data.records import SEPARATED, SPLIT, DataSet, column_key, is_empty
from counterturn.envs.data.sheets import NO_TITLE
from counterturn.envs.data.splits import TaskList, split_by_content
from counterturn.envs.data.table import one_line

BYTES = "counterturn:bytes"
"""The one key of a JSON object that stands for bytes, such as an image in Parquet."""


class Task(dict[str, Any]):
    """Holds a record whose fields are found whatever the case, spaces and underscores of their names."""

    def __missing__(self, name: str) -> Any:
        if (spelling := self._spelling(name)) is None:
            raise KeyError(f"The task has no field {name}. {suggest(str(name), self)}")
        return self[spelling]

    def __contains__(self, name: object) -> bool:
        return self._spelling(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _spelling(self, name: object) -> str | None:
        return next((key for key in self if column_key(str(key)) == column_key(str(name))), None)


@dataclass(frozen=True)
class TaskFile:
    """Holds the tasks of a file or folder, indexed by number. Each look-up returns a fresh copy."""

    _texts: list[str]
    """Each task as JSON text, which no episode can change."""
    _identities: list[int]
    _splits: list[str]
    columns: tuple[str, ...]
    """The names of all fields, also of those that are null in every task."""

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, task: int) -> Record:
        return task_from(self._texts[task])

    def text(self, task: int) -> str:
        """Returns a task as text, from which `task_from` rebuilds it in another process."""
        return self._texts[task]

    def split(self, split: Split, holdout: float = 0.1) -> TaskList:
        """Returns the numbers of a split's tasks: the data set's own, or if it has none, by a holdout of this share.

        Tasks that agree in the needed fields, or else in all, are never on both sides.
        """
        return split_by_content(self._identities, split, holdout, self._splits)


def task_from(text: str) -> Record:
    """Returns the task that `TaskFile.text` gave this text for."""
    return Task(json.loads(text, object_hook=_with_bytes))


def read_tasks(path: Path | str, needs: Sequence[str] = ()) -> TaskFile:
    """Returns a table's records by number, each as a dict. Every record must fill the fields in `needs`.

    The instances of an environment in a process share what is read.
    """
    return _read(Path(path), (needs,) if isinstance(needs, str) else tuple(needs))


@shared
def _read(path: Path, needs: tuple[str, ...]) -> TaskFile:
    texts = []
    columns: dict[str, None] = {}
    data = DataSet(path, needs=needs)
    for where, found in data:
        record = Task(found)
        columns.update(dict.fromkeys(found))
        for name in needs:
            if is_empty(record.get(name)):
                advice = (
                    ""
                    if name in record
                    else f" {suggest(name, record):.500}{NO_TITLE * (path.suffix.lower() in SEPARATED)}"
                )
                raise InputError(f"{where} has no {name}.{advice}")
        # A table's export gives each task the fields of all, with nulls.
        task = {name.strip(): value for name, value in found.items() if isinstance(value, str) or not is_empty(value)}
        texts.append(storable(json.dumps(task, ensure_ascii=False, default=_as_json)))
    require(texts, f"{path} has no tasks.")
    has_split_column = data.has_split_column
    identities = [_identity(text, needs, has_split_column) for text in texts]
    return TaskFile(texts, identities, data.splits, tuple(dict.fromkeys(map(str.strip, columns))))


def _as_json(value: object) -> object:
    return {BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _with_bytes(value: Record) -> object:
    return base64.b64decode(value[BYTES]) if BYTES in value else value


def _identity(text: str, needs: tuple[str, ...], has_split_column: bool) -> int:
    """Hashes a task, whatever the file's format, the order of the fields, the spelling of accents and its split."""
    task = json.loads(text, object_pairs_hook=lambda pairs: {k: v for k, v in sorted(pairs) if not is_empty(v)})
    fields = {column_key(name): value for name, value in task.items()}
    counted = set(map(column_key, needs))
    if has_split_column:
        fields.pop(SPLIT, None)
    texts = (f"{key}={one_line(fields.get(key))}" for key in counted or fields)
    return derive_seed(*sorted(unicodedata.normalize("NFC", field) for field in texts))
