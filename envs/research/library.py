"""The questions and the corpus that a recipe names. All instances in a process share them."""

from pathlib import Path

from counterturn.envs.errors import require
from counterturn.envs.records import TABLES, column_key, read_records
from counterturn.envs.research.corpus import Corpus, open_folder
from counterturn.envs.research.generated import generate
from counterturn.envs.research.hotpot import read_hotpot
from counterturn.envs.research.questions import QuestionSet, read_questions
from counterturn.envs.sharing import shared
from counterturn.envs.table import cell_text


def open_library(data: Path | None, folder: Path | None) -> tuple[QuestionSet, Corpus | None]:
    """The corpus is the folder, or else the pages that come with the questions, if any do."""
    return _library(_find_table(data) if data else None, folder)


def _find_table(data: Path) -> Path:
    """In a folder: GAIA's metadata, whose attachments may be tables too, or the only table, or else Parquet shards."""
    require(data.exists(), f"env.data={data} does not exist.")
    found = sorted(path for path in data.glob("[!.]*") if path.suffix.lower() in TABLES)
    found = [path for path in found if path.stem == "metadata"][:1] or found
    require(
        len(found) < 2 or all(path.suffix == ".parquet" for path in found),
        f"{data} has several tables: {', '.join(path.name for path in found[:5])}. Name one of them in env.data.",
    )
    return found[0] if len(found) == 1 else data


@shared
def _library(path: Path | None, folder: Path | None) -> tuple[QuestionSet, Corpus | None]:
    questions = _read(path) if path else generate()
    return questions, open_folder(folder, path) if folder else Corpus(questions.site) if questions.site else None


def _read(path: Path) -> QuestionSet:
    rows = [{column_key(name): cell_text(value) for name, value in own.items()} for _, own in read_records(path)]
    require(rows, f"{path} has no rows.")
    empty = {key: "" for row in rows for key in row}
    rows = [empty | row for row in rows]
    found = read_questions(path, rows)
    return read_hotpot(path, rows, found.questions) if {"context", "supportingfacts"} <= rows[0].keys() else found
