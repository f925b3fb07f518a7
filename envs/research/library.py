"""The questions and the corpus that a recipe names. All instances in a process share them."""

import functools
import threading
from pathlib import Path

from counterturn.envs.research.corpus import Corpus, open_folder
from counterturn.envs.research.generated import generate
from counterturn.envs.research.hotpot import read_hotpot
from counterturn.envs.research.questions import QuestionSet, read_questions
from counterturn.envs.research.rows import find_table, read_rows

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
    rows = read_rows(path)
    found = read_questions(path, rows)
    return read_hotpot(path, rows, found.questions) if {"context", "supportingfacts"} <= rows[0].keys() else found
