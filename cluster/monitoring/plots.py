"""Draws a run's learning curves."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from counterturn.cluster.store.run_folder import MetricsRow


def draw_curves(lines: Sequence[MetricsRow], names: Sequence[str], path: Path) -> None:
    """Saves a figure to `path` with one panel for each named metric, and its held-out values if there are any."""
    figure = Figure(figsize=(3.4 * len(names), 3))
    margin = 0.23 / len(names)  # Room for eight digits. A layout engine would draw everything twice.
    figure.subplots_adjust(left=margin, right=1 - margin / 4, bottom=0.16, top=0.9, wspace=0.32)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for key, label, style in ((name, "training", "-"), (f"eval_{name}", "held out", "o--")):
            points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
            if points:
                axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label)
        axes.set_title(name, y=1)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if name == names[0] and len(axes.lines) > 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
