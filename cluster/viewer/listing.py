"""Lists and searches episodes a page at a time, newest step first, reading only the files that the page needs."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.messages import words
from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.data.store import read_columns

Row = dict[str, Any]

PAGE_ROWS = 50
PAGE_FILES, PAGE_EPISODES = 32, 2000
"""A page ends after searching this many files or episodes, however few have matched."""
PREVIEW = 200
"""The length of an episode's preview, in characters."""
COLUMNS = ("group", "episode", "task", "part", "reward", "success", "end", "cause")
OUTCOMES: dict[str, Callable[[Row], bool]] = {
    "success": lambda row: row["end"] != "failed" and row["success"],
    "no-success": lambda row: row["end"] != "failed" and not row["success"],
    "truncated": lambda row: row["end"] == "truncated",
    "forfeited": lambda row: row["end"] == "forfeited",
    "failed": lambda row: row["end"] == "failed",
}


@dataclass(frozen=True, kw_only=True)
class Filter:
    """The conditions that a listed episode must meet. An empty field matches every episode."""

    step: str = ""
    """One step, or an inclusive range such as 3-7."""
    part: str = ""
    outcome: str = ""
    text: str = ""

    def __post_init__(self) -> None:
        self.steps()
        require(
            not self.outcome or self.outcome in OUTCOMES,
            f"There is no outcome {self.outcome!r}. {suggest(self.outcome, OUTCOMES)}",
        )

    def steps(self) -> range:
        """Returns the steps that match, or raises `InputError` if `step` is malformed."""
        if not self.step.strip():
            return range(10**9)
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", self.step)
        if not found:
            raise InputError(f"A step is a number or a range such as 3-7, and {self.step!r} is neither.")
        return range(int(found[1]), int(found[2] or found[1]) + 1)


def files_of(run: RunFolder, steps: range) -> list[Path]:
    """Returns the episode files of the given steps, newest step first."""
    return sorted((path for path in run.episode_files() if run.step_of(path) in steps), key=_place)


def page(run: RunFolder, wanted: Filter, after: str = "") -> dict[str, Any]:
    """Returns one page of matching episodes, with a cursor under `next`, which is None on the last page.

    `after` is an earlier page's cursor. It stays valid when files are added or removed.
    """
    found = re.fullmatch(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", after)
    require(found or not after, f"{after!r} is no place in a list of episodes.")
    start, skipped = ((-int(found[1]), int(found[2])), int(found[3])) if found else (None, 0)
    rows: list[Row] = []
    faults: list[str] = []
    searched = 0
    following = None
    paths = [path for path in files_of(run, wanted.steps()) if start is None or _place(path) >= start]
    for opened, path in enumerate(paths):
        step, rank = run.step_of(path), _place(path)[1]
        if len(rows) == PAGE_ROWS or opened == PAGE_FILES or searched >= PAGE_EPISODES:
            following = f"{step}.{rank}.0"
            break
        try:
            stored = _read(path, wanted)
        except InputError as error:
            faults += [str(error)] * path.exists()  # A file that a resume has just removed is not an error.
            continue
        for index in range(skipped if _place(path) == start else 0, len(stored)):
            if len(rows) == PAGE_ROWS:
                return {"rows": rows, "next": f"{step}.{rank}.{index}", "searched": searched, "faults": faults}
            searched += 1
            if row := _match(stored[index], wanted, step):
                rows.append(row)
    return {"rows": rows, "next": following, "searched": searched, "faults": faults}


def rows_of(path: Path, wanted: Filter) -> list[Row]:
    """Returns the rows of all the matching episodes in one file."""
    return [row for stored in _read(path, wanted) if (row := _match(stored, wanted, RunFolder.step_of(path)))]


def _place(path: Path) -> tuple[int, int]:
    """Returns a file's sort key: newest step first, and then by its number within the step."""
    return -RunFolder.step_of(path), int(path.stem.rpartition("-")[2])


def _read(path: Path, wanted: Filter) -> list[Row]:
    if wanted.text:
        rows = read_columns(path, (*COLUMNS, "prompt"), ("advantage", "trained", "message", "observation", "guidance"))
    else:
        rows = read_columns(path, COLUMNS, ("advantage", "trained", "message"))
    require(
        not wanted.part or all("part" in row for row in rows),
        "Some episodes were stored by an earlier release, without their part of the mixture.",
    )
    return rows


def _match(row: Row, wanted: Filter, step: int) -> Row | None:
    """Returns an episode's row for the list, or None if it does not match."""
    if wanted.part not in ("", row.get("part")) or (wanted.outcome and not OUTCOMES[wanted.outcome](row)):
        return None
    if wanted.text:
        preview = _around(wanted.text, _texts(row))
        if preview is None:
            return None
    else:
        preview = words(json.loads(row["turns"][-1]["message"]))[:PREVIEW] if row["turns"] else ""
    return (
        {name: row.get(name, "") for name in COLUMNS}
        | {
            "step": step,
            "group": str(row["group"]),  # JavaScript would round a large number.
            "cause": row["cause"][:PREVIEW],
            "advantages": [turn["advantage"] if turn.get("trained", True) else None for turn in row["turns"]],
            "preview": preview,
        }
    )


def _texts(row: Row) -> list[str]:
    texts = list(map(words, json.loads(row["prompt"])))
    for turn in row["turns"]:
        messages = [json.loads(turn["message"]), *json.loads(turn["observation"])]
        texts += [turn.get("guidance", ""), *map(words, messages)]
    return [*texts, row["cause"]]


def _around(sought: str, texts: list[str]) -> str | None:
    """Returns the text around the first match of `sought`, ignoring case, or None if there is none."""
    for text in texts:
        if (at := text.lower().find(sought.lower())) >= 0:
            start = max(0, at - PREVIEW // 8)
            return "…" * bool(start) + text[start : start + PREVIEW]
    return None
