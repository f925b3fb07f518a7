"""Defines what a check can find, and turns the findings on many devices into one line of the report."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LABELS = {"passed": "pass", "failed": "FAIL", "skipped": "skip"}
WIDTH = 120
MOST_SHOWN = 3
"""A line shows this many different failures, and this many places for each. The JSON report has all."""


@dataclass(frozen=True)
class Check:
    """The name of a line of the report, its time limit in seconds, and what to do if it fails."""

    name: str
    seconds: float
    remedy: str


@dataclass(frozen=True)
class Figures:
    """What a check measured when it passed. `text` is a template for `str.format`, whose fields are `values`."""

    text: str
    values: Mapping[str, float | str]


class Skipped(Exception):
    """A check does not apply here, for the reason in the message."""


class Failed(Exception):
    """A check found a fault. A `remedy` replaces the check's usual one, and `log` is what its process last wrote."""

    def __init__(self, message: str, remedy: str = "", log: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy
        self.log = log


Findings = Mapping[str, Figures | Failed | Skipped]
"""What a check found in each place, such as `node3 GPU 5`. The place is empty for the machine or cluster as a whole."""


def require_within(error: float, tolerance: float, what: str) -> None:
    """Raises `Failed` unless the error is at most the tolerance, which NaN is not."""
    if not error <= tolerance:
        raise Failed(f"{what} is off by {error:.2g}, and the tolerance is {tolerance:.2g}.")


def make_line(check: Check, findings: Findings, seconds: float) -> dict[str, Any]:
    """Returns a check's entry in the report. It fails if any place failed, and is skipped only if all were."""
    failures = {place: found for place, found in findings.items() if isinstance(found, Failed)}
    passes = {place: found for place, found in findings.items() if isinstance(found, Figures)}
    line: dict[str, Any] = {"name": check.name}
    if failures:
        line |= {"status": "failed", "text": _failures(failures)}
        line["remedy"] = " ".join(dict.fromkeys(failure.remedy or check.remedy for failure in failures.values()))
        line["failures"] = {place: {"error": str(failure), "log": failure.log} for place, failure in failures.items()}
    elif passes:
        line |= {"status": "passed", "text": _merged(passes.values())}
    else:
        line |= {"status": "skipped", "text": " ".join(dict.fromkeys(map(str, findings.values())))}
    return line | {"figures": {place: dict(found.values) for place, found in passes.items()}, "seconds": seconds}


def render_line(line: Mapping[str, Any]) -> str:
    """Formats an entry of the report for a terminal."""
    head = f"{LABELS[line['status']]}  {line['name']:<10} "
    paragraphs = [*line["text"].splitlines(), *([f"Remedy: {line['remedy']}"] if "remedy" in line else [])]
    room = WIDTH - len(head)
    rows = (row for text in paragraphs for row in textwrap.wrap(text, room, break_on_hyphens=False))
    return head + f"\n{' ' * len(head)}".join(rows)


def render_summary(report: Mapping[str, Any]) -> str:
    """Formats the last line of the report, which counts the others."""
    statuses = [line["status"] for line in report["checks"]]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in LABELS)
    advice = "" if report["passed"] else " With --json, the report has each failure's log."
    return f"{counts}, in {report['seconds']:.0f} s.{advice}"


def _failures(failures: Mapping[str, Failed]) -> str:
    """Describes the failures, one to a row. Places that failed alike share a row."""
    by_message = defaultdict(list)
    for place, failure in failures.items():
        by_message[str(failure)].append(place)
    rows = [f"{_some(places, ', ')}: {text}" if any(places) else text for text, places in by_message.items()]
    return _some(rows, "\n")


def _some(items: Sequence[str], separator: str) -> str:
    more = [f"and {len(items) - MOST_SHOWN} more"] if len(items) > MOST_SHOWN else []
    return separator.join([*items[:MOST_SHOWN], *more])


def _merged(passes: Iterable[Figures]) -> str:
    """Fills each template once, with the range of each number over the places, in which one slow device shows."""
    by_text = defaultdict(list)
    for figures in passes:
        by_text[figures.text].append(figures.values)
    return "\n".join(
        text.format(**{key: _Range([values[key] for values in found]) for key in found[0]})
        for text, found in by_text.items()
    )


@dataclass(frozen=True)
class _Range:
    values: Sequence[Any]

    def __format__(self, specification: str) -> str:
        if isinstance(self.values[0], str):
            return " or ".join(dict.fromkeys(self.values))
        return " to ".join(dict.fromkeys(format(end(self.values), specification) for end in (min, max)))
