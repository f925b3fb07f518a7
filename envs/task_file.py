"""A user's own tasks, one for each record of a file, with a holdout by their content."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.errors import InputError, require, suggest
from counterturn.envs.files import Record
from counterturn.envs.protocol import Split
from counterturn.envs.records import NO_TITLE, SEPARATED, column_key, is_empty, read_records
from counterturn.envs.seeds import derive_seed, split_by_content
from counterturn.envs.sharing import shared
from counterturn.envs.speech import storable
from counterturn.envs.table import one_line


class Task(dict[str, Any]):
    """A record whose fields are found whatever the case, spaces and underscores of their names."""

    def __missing__(self, name: str) -> Any:
        if (own := self._spelling(name)) is None:
            raise KeyError(f"The task has no field {name}. {suggest(str(name), self)}")
        return self[own]

    def __contains__(self, name: object) -> bool:
        return self._spelling(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _spelling(self, name: object) -> str | None:
        return next((own for own in self if column_key(str(own)) == column_key(str(name))), None)


@dataclass(frozen=True)
class TaskFile:
    _texts: list[str]
    """As JSON, which no episode can change."""
    _identities: list[int]

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, task: int) -> Record:
        return Task(json.loads(self._texts[task]))

    def split(self, split: Split, holdout: float = 0.1) -> list[int]:
        """The numbers of a split's tasks. Those that agree in the needed fields, or else in all, fall on one side."""
        return split_by_content(self._identities, split, holdout)


def read_tasks(path: Path | str, needs: Sequence[str] = ()) -> TaskFile:
    """A table's records by number, each as a dict. Every one must fill the fields that it `needs`.

    The instances of an environment in a process share what is read.
    """
    return _read(Path(path), (needs,) if isinstance(needs, str) else tuple(needs))


@shared
def _read(path: Path, needs: tuple[str, ...]) -> TaskFile:
    texts, identities = [], []
    for where, found in read_records(path):
        record = Task(found)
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
        texts.append(storable(json.dumps(task, ensure_ascii=False, default=str)))
        identities.append(_identity(texts[-1], needs))
    require(texts, f"{path} has no tasks.")
    return TaskFile(texts, identities)


def _identity(text: str, needs: tuple[str, ...]) -> int:
    """The same in each file format, whatever the order of the fields and the spelling of accents."""
    task = json.loads(text, object_pairs_hook=lambda pairs: {k: own for k, own in sorted(pairs) if not is_empty(own)})
    fields, counted = {column_key(name): value for name, value in task.items()}, set(map(column_key, needs))
    texts = (f"{key}={one_line(fields.get(key))}" for key in counted or fields)
    return derive_seed(*sorted(unicodedata.normalize("NFC", own) for own in texts))
