"""Lists and searches episodes a page at a time, newest step first, reading only the files that the page needs."""

import json
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.messages import headline, words
from counterturn.cluster.viewer.steps import Steps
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
WITHIN = {
    "": ("prompt", "guidance", "action", "observation", "cause"),
    "turns": ("guidance", "action", "observation", "cause"),
    "actions": ("action",),
    "observations": ("observation",),
}
"""The kinds of text that a search reads, for each value of `Filter.within`."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """The conditions that a listed episode must meet. An empty field matches every episode."""

    step: str = ""
    """A step, an inclusive range such as 3-7, or several of them with commas between."""
    part: str = ""
    task: str = ""
    outcome: str = ""
    text: str = ""
    within: str = ""
    """Where `text` is sought."""

    def __post_init__(self) -> None:
        self.steps()
        require(re.fullmatch(r"\s*[0-9]{0,19}\s*", self.task), f"A task is a number, and {self.task!r} is not.")
        require(self.within in WITHIN, f"A search cannot be within {self.within!r}. {suggest(self.within, WITHIN)}")
        require(
            not self.outcome or self.outcome in OUTCOMES,
            f"There is no outcome {self.outcome!r}. {suggest(self.outcome, OUTCOMES)}",
        )

    def steps(self) -> Steps:
        """Returns the steps that match, or raises `InputError` if `step` is malformed."""
        return Steps.parse(self.step)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors that a damaged value in an episode file causes into an `InputError` that names the file."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read the episodes in {path}: {error!r}") from error


def files_of(run: RunFolder, steps: Container[int]) -> list[Path]:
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
            with reading(path):
                stored = _read(path, wanted)
                for index in range(skipped if _place(path) == start else 0, len(stored)):
                    if len(rows) == PAGE_ROWS:
                        return {"rows": rows, "next": f"{step}.{rank}.{index}", "searched": searched, "faults": faults}
                    searched += 1
                    if row := _match(stored[index], wanted, step):
                        rows.append(row)
        except InputError as error:
            faults += [str(error)] * path.exists()  # A file that a resume has just removed is not an error.
    return {"rows": rows, "next": following, "searched": searched, "faults": faults}


def rows_of(path: Path, wanted: Filter) -> list[Row]:
    """Returns the rows of all the matching episodes in one file."""
    with reading(path):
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
    if wanted.task.strip() and int(wanted.task) != row["task"]:
        return None
    if wanted.text:
        if (shown := _hit(row, wanted)) is None:
            return None
    else:
        shown = {"preview": words(json.loads(row["turns"][-1]["message"]))[:PREVIEW] if row["turns"] else ""}
    return (
        {name: row.get(name, "") for name in COLUMNS if name != "cause"}
        | {
            "step": step,
            "group": str(row["group"]),  # JavaScript would round a large number.
            "headline": headline(row["cause"])[:PREVIEW],
            "advantages": [turn["advantage"] if turn.get("trained", True) else None for turn in row["turns"]],
        }
        | shown
    )


def _texts(row: Row) -> Iterator[tuple[str, int | None, str]]:
    """Yields each text of an episode with its kind and its turn. The prompt, which many episodes share, comes last."""
    for number, turn in enumerate(row["turns"]):
        yield "guidance", number, turn.get("guidance", "")
        yield "action", number, words(json.loads(turn["message"]))
        yield from (("observation", number, words(message)) for message in json.loads(turn["observation"]))
    yield "cause", None, row["cause"]
    yield from (("prompt", None, words(message)) for message in json.loads(row["prompt"]))


def _hit(row: Row, wanted: Filter) -> Row | None:
    """Returns where the sought text first occurs, ignoring case, with the text around it. None if it does not."""
    sought = re.compile(re.escape(wanted.text), re.IGNORECASE)
    for kind, turn, text in _texts(row):
        if kind in WITHIN[wanted.within] and (found := sought.search(text)):
            start = max(0, found.start() - PREVIEW // 8)
            preview = "…" * bool(start) + text[start : max(start + PREVIEW, found.end())]
            return {"preview": preview, "found_in": kind, "turn": turn}
    return None
