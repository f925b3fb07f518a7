"""Reads WebArena's task file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.benchmarks.webarena.sites import NAMES, Sites
from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.data.files import read_json

CHECKS = ("string_match", "url_match", "program_html")
MATCHES = ("exact_match", "must_include", "fuzzy_match")
PLACEHOLDER = re.compile(f"__({'|'.join(NAMES).upper()})__")
MOST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Task:
    """Holds one entry of the task file, with the sites, checks and judge that it needs."""

    id: int
    template: int
    """Tasks of one template differ only in a name or a number."""
    sites: frozenset[str]
    checks: frozenset[str]
    judged: bool
    tokenized: bool
    """If true, its answer is one character, which the evaluator looks for among NLTK's tokens."""
    text: str
    """Holds the entry as JSON, with placeholders for the sites' URLs."""

    def config(self, sites: Sites) -> dict[str, Any]:
        """Returns the entry as BrowserGym takes it, with the sites' URLs filled in."""
        filled = PLACEHOLDER.sub(lambda match: sites.urls[match[1].lower()], self.text)
        return {"geolocation": None} | dict(json.loads(filled))


def read_tasks(path: Path) -> list[Task]:
    """Reads and validates a task file, or the test.raw.json in a folder."""
    path = path / "test.raw.json" if path.is_dir() else path
    entries = read_json(path, MOST_BYTES)
    require(isinstance(entries, list) and entries, f"{path} is not a list of tasks, as WebArena's test.raw.json is.")
    tasks = []
    for number, entry in enumerate(entries, 1):
        where = f"{path}, entry {number},"
        try:
            tasks.append(_task(entry, where))
        except KeyError as error:
            raise InputError(f"{where} has no field {error}.") from error
        except (TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{where} has a field of the wrong type ({error}).") from error
    return tasks


def _task(entry: dict[str, Any], where: str) -> Task:
    text = json.dumps(entry)
    evaluation = entry["eval"]
    checks = evaluation["eval_types"]
    answers = evaluation["reference_answers"] if "string_match" in checks else {}
    named = (("site", entry["sites"], NAMES), ("check", checks, CHECKS), ("match", answers, MATCHES))
    for noun, names, known in named:
        for name in names:
            require(name in known, f"{where} has the unknown {noun} {name!r}. {suggest(name, known)}")
    require(entry["sites"] and entry["intent"].strip(), f"{where} needs sites and an intent.")
    require(entry["start_url"].strip(), f"{where} needs a start_url.")
    # The evaluators multiply the scores of what is listed, so an empty list would pay for anything.
    wanted = {
        "string_match": answers and all(answers.values()),
        "url_match": evaluation.get("reference_url"),
        "program_html": evaluation.get("program_html"),
    }
    require(checks and all(wanted[check] for check in checks), f"{where} has a check with nothing to compare.")
    included = answers.get("must_include", [])
    require(isinstance(included, list) and all(map(str.strip, included)), f"{where} needs texts as must_include.")
    fuzzy = answers.get("fuzzy_match", [])
    require(
        isinstance(fuzzy, list) or (fuzzy == "N/A" and "string_note" in evaluation),
        f'{where} needs a list as fuzzy_match, or "N/A" with the reason as string_note.',
    )
    return Task(
        id=int(entry["task_id"]),
        template=int(entry["intent_template_id"]),
        sites=frozenset({*entry["sites"], *map(str.lower, PLACEHOLDER.findall(text))}),
        checks=frozenset(checks),
        judged="fuzzy_match" in answers,
        tokenized=len(included) == 1 and len(included[0].strip().strip("'\"")) == 1,
        text=text,
    )
