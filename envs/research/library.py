"""The questions and the corpus that a recipe names. All instances in a process share them."""

import functools
import json
import threading
from pathlib import Path

from counterturn.envs.errors import require
from counterturn.envs.files import open_text, parse_json
from counterturn.envs.research.corpus import Corpus, open_folder
from counterturn.envs.research.generated import generate
from counterturn.envs.research.hotpot import read_hotpot
from counterturn.envs.research.questions import QuestionSet, find_table, read_questions, rows_of
from counterturn.envs.table import Table, read_table

_loading = threading.Lock()


def open_library(data: Path | None, folder: Path | None) -> tuple[QuestionSet, Corpus | None]:
    """The corpus is the folder, or else the pages that come with the questions, if any do."""
    path = find_table(data) if data else None
    with _loading:
        return _library(path, folder, *(own.stat().st_mtime_ns for own in (path, folder) if own and own.exists()))


@functools.lru_cache(maxsize=4)
def _library(path: Path | None, folder: Path | None, *modified: int) -> tuple[QuestionSet, Corpus | None]:
    questions = _read(path) if path else generate()
    return questions, open_folder(folder, path) if folder else Corpus(questions.site) if questions.site else None


def _read(path: Path) -> QuestionSet:
    rows = rows_of(_list_as_table(path) if path.suffix.lower() == ".json" else read_table(path))
    questions = read_questions(path, rows)
    return (
        read_hotpot(path, rows, questions.questions) if {"context", "supportingfacts"} <= rows[0].keys() else questions
    )


def _list_as_table(path: Path) -> Table:
    """HotpotQA's own files are one JSON list."""
    with open_text(path) as file:
        records = parse_json(file.read(), str(path))
    require(
        isinstance(records, list) and records and all(isinstance(own, dict) for own in records),
        f"{path} must hold a JSON list of objects. A file with an object on each line is named *.jsonl.",
    )
    names = tuple(dict.fromkeys(name for record in records for name in record))
    return Table(names, [tuple(_cell(record.get(name)) for name in names) for record in records])


def _cell(value: object) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return " ".join(text.split())
