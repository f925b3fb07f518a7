"""Turns a run's metrics into the points of its curves. Every point is a value that the run recorded."""

import math
from collections import defaultdict
from operator import itemgetter

from counterturn.cluster.store.run_folder import MetricsRow

Point = tuple[int, float]
"""A step and its value."""

MOST_POINTS = 2000
"""A curve of training keeps every step up to this many."""


def curves(lines: list[MetricsRow], most: int = MOST_POINTS) -> list[tuple[str, list[Point]]]:
    """Returns each numeric metric's name with its points: all the held-out ones, and at most `most` of any other."""
    points: dict[str, list[Point]] = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                points[name].append((line["step"], value))
    return [(name, curve if name.startswith("eval_") else thinned(curve, most)) for name, curve in points.items()]


def thinned(points: list[Point], most: int = MOST_POINTS) -> list[Point]:
    """Returns at most `most` of the points: both ends, and the lowest and the highest of each stretch between them."""
    if len(points) <= most:
        return points
    width = math.ceil(len(points) / (most // 2 - 1))
    stretches = [points[start : start + width] for start in range(0, len(points), width)]
    extremes = (choose(stretch, key=itemgetter(1)) for stretch in stretches for choose in (min, max))
    return sorted({points[0], *extremes, points[-1]})
