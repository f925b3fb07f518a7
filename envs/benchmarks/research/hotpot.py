"""Reads HotpotQA, and turns its paragraphs into a site with one page for each."""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from counterturn.envs.benchmarks.research.corpus import url_of
from counterturn.envs.benchmarks.research.generated import page
from counterturn.envs.benchmarks.research.questions import QuestionSet, ResearchQuestion
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.files import parse_json


def read_hotpot(path: Path, rows: list[dict[str, str]], questions: list[ResearchQuestion]) -> QuestionSet:
    """Returns the questions with their gold pages, and a site made of their paragraphs.

    All paragraphs are pooled, so each question's distractors are those of the whole file.
    """
    names: dict[tuple[str, str], str] = {}
    site: dict[str, bytes] = {}
    supported = []
    for number, (row, question) in enumerate(zip(rows, questions, strict=True), 1):
        where = f"{path}, question {number}"
        name_by_title = {}
        try:
            paragraphs = [(title, "".join(lines)) for title, lines in _pairs(row["context"], "sentences", where)]
            gold = [title for title, _ in _pairs(row["supportingfacts"], "sent_id", where)]
            for title, text in paragraphs:
                if (title, text) not in names:
                    names[title, text] = name = next(name for name in _names(title) if name not in site)
                    site[name] = page(title, f"<p>{escape(text)}</p>")
                name_by_title[title] = names[title, text]
            support = {
                url_of(name_by_title[title]): title for title in gold if title in name_by_title
            }  # The fullwiki files lack some.
        except (TypeError, ValueError, KeyError):
            raise InputError(f"{where}: context and supporting_facts are not in HotpotQA's form.") from None
        supported.append(ResearchQuestion(question.text, question.answer, support))
    require(site, f"{path} has no paragraphs.")
    return QuestionSet("HotpotQA", supported, site)


def _pairs(cell: str, second: str, where: str) -> list[Any]:
    """Returns a cell as pairs. The authors' files hold a list of pairs, and the Hugging Face Hub's a pair of lists."""
    value = parse_json(cell, where)
    return list(zip(value["title"], value[second], strict=True) if isinstance(value, dict) else value)


def _names(title: str) -> Iterator[str]:
    stem = re.sub(r"\W+", "_", title).strip("_") or "page"
    yield f"{stem}.html"
    yield from (f"{stem}_{number}.html" for number in range(2, 10**9))
