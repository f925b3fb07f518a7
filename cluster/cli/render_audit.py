"""Formats an audit's result as text."""

from collections.abc import Sequence
from typing import Any

from counterturn.cluster.cli.render import Result, columns

COLUMNS = {"correlation": "correlation", "beyond_outcome": "beyond outcome", "tied": "tied groups", "bits": "bits"}
GRADIENT_COLUMNS = {"grpo_cosine": "cosine with GRPO's", "agreement": "with the true one", "over_grpo": "times GRPO's"}
ONLY_GRPO = 0.99


def _number(value: float | None, form: str = "+z.2f") -> str:
    return "-" if value is None else format(value, form)


def _with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    return _number(value) + (f" [{_number(interval[0])}, {_number(interval[1])}]" if interval else "")


def _correlations(methods: dict[str, Any]) -> str:
    """Formats the table of correlations. Consecutive methods with the same ceilings share one row of ceilings."""
    keys = [key for key in COLUMNS if any(key in row for row in methods.values())]
    rows = [["", *(COLUMNS[key] for key in keys)]]
    ceilings = [row["ceilings"] for row in methods.values()]
    for (name, row), following in zip(methods.items(), [*ceilings[1:], None], strict=True):
        rows.append([name, *(_with_interval(row.get(key), row["intervals"].get(key)) for key in keys)])
        if row["ceilings"] != following:
            rows.append(["  ceiling", *(_number(row["ceilings"].get(key)) for key in keys)])
    return columns(rows)


def _costs_and_flags(methods: dict[str, Any]) -> str:
    rows = [["", "right signs", "groups with signal", "tokens", "pays for"]]
    for name, row in methods.items():
        tokens = ", ".join(f"{count:,} in {kind}" for kind, count in row["tokens"].items() if count)
        flags = ", ".join(row["flags"]).replace("_", " ")
        rows.append([name, _number(row["right_signs"], ".0%"), f"{row['signal']:.0%}", tokens or "0", flags])
    return columns(rows)


def _gradients(result: Result) -> str:
    """Formats the table of gradients, and says which methods are only GRPO here and how much credit could gain."""
    if not (ceiling := result["gradient_ceiling"]):
        return ""
    measured = {name: row["gradient"] for name, row in result["methods"].items() if row["gradient"]}
    rows = [["", *GRADIENT_COLUMNS.values()]]
    for name, row in [*measured.items(), ("  true worth", ceiling)]:
        rows.append([name, *(_with_interval(row[key], row["intervals"][key]) for key in GRADIENT_COLUMNS)])
    lines = ["The policy gradient, with 95% intervals:", "", columns(rows), ""]
    if alike := [name for name, row in measured.items() if name != "grpo" and (row["grpo_cosine"] or 0) >= ONLY_GRPO]:
        lines.append(f"On this task these give GRPO's own gradient, and should learn as it does: {', '.join(alike)}.")
    if (ceiling["intervals"]["agreement"] or [0])[0] <= 0:
        lines.append("These groups are too few to find the true gradient, so the agreements mean little.")
    elif ceiling["over_grpo"]:
        lines.append(f"With true worth as its credit, a step would gain about {ceiling['over_grpo']:.1f} times GRPO's.")
    else:
        lines.append("GRPO's gradient shows no agreement with the true one here.")
    return "\n".join(lines)


def audit(result: Result) -> str:
    """Formats an audit's counts, correlations and gradients, each method's costs and flags, and the skipped ones."""
    head = (
        f"{result['groups']} groups ({result['tied_groups']} tied), {result['turns']} turns, "
        f"{result['tokens']['episodes']:,} sampled tokens. "
        f"Rank correlation with the worth by {result['forks']} forks a turn, with 95% intervals:"
    )
    skipped = "\n".join(f"Skipped {name}. {reason}" for name, reason in result["skipped"].items())
    parts = (head, _correlations(result["methods"]), _gradients(result), _costs_and_flags(result["methods"]), skipped)
    return "\n\n".join(filter(None, parts))
