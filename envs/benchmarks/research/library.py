"""Loads the questions and the corpus that a recipe names. All instances in a process share them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from counterturn.envs.benchmarks.research.corpus import SUFFIXES, Corpus, open_folder
from counterturn.envs.benchmarks.research.generated import generate
from counterturn.envs.benchmarks.research.hotpot import read_hotpot
from counterturn.envs.benchmarks.research.questions import QuestionSet, read_questions
from counterturn.envs.core.errors import require
from counterturn.envs.core.reads import note_data
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.data_sets import TABLES, files_under
from counterturn.envs.data.records import DataSet, column_key
from counterturn.envs.data.table import cell_text


def open_library(data: Path | None, folder: Path | None) -> tuple[QuestionSet, Corpus | None]:
    """Returns the questions and their corpus: `folder`, or else the pages that come with them, or else None."""
    return _library(_find_table(data) if data else None, folder)


def _find_table(data: Path) -> Path:
    """Returns `data`, or GAIA's metadata file if it is a folder with one, since attachments may be tables too."""
    require(data.exists() or "*" in data.name, f"env.data={data} does not exist.")
    metadata = (path for path in sorted(data.glob("metadata.*")) if path.name.removeprefix("metadata") in TABLES)
    return next(metadata, data)


@shared
def _library(path: Path | None, folder: Path | None) -> tuple[QuestionSet, Corpus | None]:
    questions = _read(path) if path else generate()
    for page in files_under(folder, SUFFIXES) if folder else ():  # They are read only when an episode asks for one.
        note_data(page)
    return questions, open_folder(folder, path) if folder else Corpus(questions.site) if questions.site else None


def _read(path: Path) -> QuestionSet:
    data = DataSet(path)
    rows = [{column_key(name): _text(value) for name, value in record.items()} for _, record in data]
    require(rows, f"{path} has no rows.")
    empty = {key: "" for row in rows for key in row}
    rows = [empty | row for row in rows]
    found = read_questions(path, rows)
    found = read_hotpot(path, rows, found.questions) if {"context", "supportingfacts"} <= rows[0].keys() else found
    return replace(found, splits=data.splits)


def _text(value: object) -> str:
    """Returns a cell's text. A binary cell, such as an image, is no part of a question and gives ""."""
    with suppress(UnicodeDecodeError):
        return cell_text(value)
    return ""
