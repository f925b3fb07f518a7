"""Draws the curves of a comparison."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from counterturn.cluster.experiments.grouping import settings_in, short_names
from counterturn.envs.core.errors import InputError

COLOURS = 10
STYLES = ("-", "--", ":", "-.")
WIDTH, ROW_HEIGHT = 10, 3.8
"""The size of a row of plots, in inches."""
LEGEND_CHARACTERS = 110
"""How many characters fit in a line of the legend."""


def draw_groups(
    axes: Axes,
    result: Mapping[str, Any],
    by: str = "steps",
    stratum: str = "",
    colours: Mapping[str, str] | None = None,
) -> None:
    """Draws each group's mean over seeds, with its 95% band, against steps, episodes or tokens.

    `result` is what `compare` returns. The baseline is grey unless `colours` names a colour for it.
    """
    opacity = min(0.15, 0.6 / len(result["groups"]))  # Many bands would hide the lines.
    extent: list[float] = []
    for index, (label, group) in enumerate(result["groups"].items(), -1):
        if stratum not in group["curves"]:
            continue
        curve = group["curves"][stratum][by]
        colour = (colours or {}).get(label, "0.25" if index < 0 else f"C{index % COLOURS}")
        style = STYLES[max(index, 0) // COLOURS % len(STYLES)] if len(curve["x"]) > 1 else "o"
        axes.plot(curve["x"], curve["mean"], style, color=colour, label=_literal(label))
        if curve["low"]:
            axes.fill_between(curve["x"], curve["low"], curve["high"], color=colour, alpha=opacity, linewidth=0)
        extent += [value for end in curve["range"] for value in end]
    if extent and (margin := (max(extent) - min(extent)) / 5):  # The band of two seeds would flatten the curves.
        axes.set_ylim(min(extent) - margin, max(extent) + margin)
    axes.set(xlabel=by, ylabel=_literal(result["metric"]))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)


def draw_comparison(result: Mapping[str, Any], path: Path) -> None:
    """Saves a figure with a row of plots for each stratum. A dotted line marks the budget that the table reports.

    The legend has the groups' short names, and the figure grows by its height so that the plots keep theirs.
    """
    strata = short_names(dict.fromkeys(name for group in result["groups"].values() for name in group["curves"]))
    views = ("steps", "tokens") if result["budgets"]["tokens"] else ("steps",)
    names = short_names(result["groups"])
    figure = Figure(figsize=(WIDTH, ROW_HEIGHT * len(strata)), layout="constrained")
    lines: dict[str, Line2D] = {}
    for row, stratum in zip(figure.subplots(len(strata), len(views), squeeze=False), strata, strict=True):
        for axes, by in zip(row, views, strict=True):
            draw_groups(axes, result, by, stratum)
            drawn = (label for label, group in result["groups"].items() if stratum in group["curves"])
            lines |= zip(drawn, axes.lines, strict=True)
            axes.set_title(fill(_literal(strata[stratum]), 55), fontsize="medium")
            if budget := result["budgets"][by]:
                axes.axvline(budget[stratum], color="0.6", linestyle=":", linewidth=1)
    texts = [name + " (baseline)" * (label == result["baseline"] and len(names) > 1) for label, name in names.items()]
    is_partial = any(len(settings_in(label)) > len(name.split(" ")) for label, name in names.items())
    legend = figure.legend(
        [lines[label] for label in names],
        [fill(_literal(text), LEGEND_CHARACTERS) for text in texts],
        loc="outside lower center",
        ncols=max(1, LEGEND_CHARACTERS // (max(map(len, texts)) + 9)),
        title="The groups differ in further keys, which the table lists." if is_partial else None,
        title_fontsize="small",
        frameon=False,
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
    try:
        figure.savefig(path, dpi=110, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot draw {path}: {getattr(error, 'strerror', error)}.") from error


def _literal(text: str) -> str:
    """Escapes dollar signs, since Matplotlib reads the text between two of them as a formula."""
    return text.replace("$", r"\$")
