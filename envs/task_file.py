"""A user's own tasks, one for each record of a file, with a holdout by their content."""

import json
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs.errors import InputError, require, suggest
from counterturn.envs.files import Record
from counterturn.envs.protocol import Split
from counterturn.envs.records import column_key, is_empty, read_records, respelled
from counterturn.envs.seeds import derive_seed, split_by_content
from counterturn.envs.sharing import shared
from counterturn.envs.table import one_line


@dataclass(frozen=True)
class TaskFile:
    _texts: list[str]
    """As JSON, which no episode can change."""
    _places: list[str]
    _identities: list[int]

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, task: int) -> Record:
        return dict(json.loads(self._texts[task]))

    def where(self, task: int) -> str:
        """The file and line, for messages."""
        return self._places[task]

    def split(self, split: Split, holdout: float = 0.1) -> list[int]:
        return split_by_content(self._identities, split, holdout)


@shared
def read_tasks(path: Path, needs: tuple[str, ...] = (), takes: tuple[str, ...] = ()) -> TaskFile:
    """Every task must fill the fields that it `needs`. These and those that it `takes` are found in any spelling."""
    texts, places, identities = [], [], []
    for where, found in read_records(path):
        record = respelled(found, (*needs, *takes))
        for name in needs:
            if is_empty(record.get(name)):
                raise InputError(f"{where} has no {name}. {'' if name in record else suggest(name, record)}".strip())
        task = {name: value for name, value in record.items() if isinstance(value, str) or not is_empty(value)}
        texts.append(json.dumps(task, ensure_ascii=False, default=str).encode(errors="replace").decode())
        places.append(where)
        identities.append(_identity(texts[-1]))
    require(texts, f"{path} has no tasks.")
    return TaskFile(texts, places, identities)


def _identity(text: str) -> int:
    """The same in each file format, whatever the order of the fields."""
    task = json.loads(text, object_pairs_hook=lambda pairs: {k: own for k, own in sorted(pairs) if not is_empty(own)})
    return derive_seed(*sorted(f"{column_key(name)}={one_line(value)}" for name, value in task.items()))
