"""Lists the benchmark's tasks and official splits, so that they are known without starting its engine."""

from typing import Literal

Part = Literal["train", "dev", "test"]

VARIATIONS = {
    "boil": 30,
    "melt": 30,
    "freeze": 30,
    "change-the-state-of-matter-of": 30,
    "use-thermometer": 540,
    "measure-melting-point-known-substance": 436,
    "measure-melting-point-unknown-substance": 300,
    "power-component": 20,
    "power-component-renewable-vs-nonrenewable-energy": 20,
    "test-conductivity": 900,
    "test-conductivity-of-unknown-substances": 600,
    "find-living-thing": 300,
    "find-non-living-thing": 300,
    "find-plant": 300,
    "find-animal": 300,
    "grow-plant": 126,
    "grow-fruit": 126,
    "chemistry-mix": 32,
    "chemistry-mix-paint-secondary-color": 36,
    "chemistry-mix-paint-tertiary-color": 36,
    "lifespan-longest-lived": 125,
    "lifespan-shortest-lived": 125,
    "lifespan-longest-lived-then-shortest-lived": 125,
    "identify-life-stages-1": 14,
    "identify-life-stages-2": 10,
    "inclined-plane-determine-angle": 168,
    "inclined-plane-friction-named-surfaces": 1386,
    "inclined-plane-friction-unnamed-surfaces": 162,
    "mendelian-genetics-known-plant": 120,
    "mendelian-genetics-unknown-plant": 480,
}
"""Gives each task type's number of variations, in the order of the benchmark's ids, 1-1 to 10-2."""

TASKS = [(task_type, variation) for task_type, count in VARIATIONS.items() for variation in range(count)]


def part_of(task_type: str, variation: int) -> Part:
    """Returns a variation's official set: the first two quarters are train, the third is dev, and the rest is test."""
    quarter = VARIATIONS[task_type] // 4
    return "train" if variation < 2 * quarter else "dev" if variation < 3 * quarter else "test"
