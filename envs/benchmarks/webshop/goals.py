"""Numbers the tasks, gives each its options and price limit, and splits them."""

import bisect
import functools
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from counterturn.envs.benchmarks.webshop.products import Instruction, Product
from counterturn.envs.core.seeds import derive_seed, is_held_out

OFFICIAL_SEED = 233
OFFICIAL_SETS = {"test": slice(500), "dev": slice(500, 1500), "train": slice(1500, None)}
"""Positions in the original's shuffled list of goals."""
LIMITS = range(10, 1000, 10)


@dataclass(frozen=True)
class Goal:
    product: Product
    wish: str
    """The instruction without the options that a synthetic one adds, and without the price."""
    text: str
    attributes: tuple[str, ...]
    options: tuple[tuple[str, str], ...]
    """Names and values. A human instruction gives no names, and they are empty."""
    limit: float


class Goals:
    """Tasks in the order of the products. One is made when it is asked for, since options combine into millions."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self._instructions = instructions
        self._firsts = [0, *itertools.accumulate(map(_combinations, instructions))]

    def __len__(self) -> int:
        return self._firsts[-1]

    def goal(self, task: int, price_seed: int) -> Goal:
        index = bisect.bisect_right(self._firsts, task) - 1
        instruction = self._instructions[index]
        product, text = instruction.product, instruction.text
        options = tuple(("", value) for value in instruction.options or ())
        if instruction.options is None:
            chosen = _combination(product, task - self._firsts[index])
            options = tuple(chosen.items())
            text += " with " * bool(chosen) + ", and ".join(f"{name}: {value}" for name, value in chosen.items())
        limit = _limit(product.price(price_seed), derive_seed("limit", price_seed, product.asin, instruction.text))
        if limit < math.inf:
            text += f", and price lower than {limit:.2f} dollars"
        return Goal(product, instruction.text, text, instruction.attributes, options, limit)

    def official(self, name: str) -> Sequence[int]:
        return self._shuffled[OFFICIAL_SETS[name]]

    def without_variants(self, tasks: Sequence[int], held_out: Sequence[int]) -> Sequence[int]:
        """Returns `tasks` less those that differ from a held-out task only in their options."""
        tested = {bisect.bisect_right(self._firsts, task) for task in held_out}
        return [task for task in tasks if bisect.bisect_right(self._firsts, task) not in tested]

    def by_product(self, share: float, *, held_out: bool) -> Sequence[int]:
        """A product's tasks differ in little more than a size, so they stay together."""
        return [
            task
            for instruction, span in zip(self._instructions, itertools.pairwise(self._firsts), strict=True)
            if is_held_out(instruction.product.asin, share) == held_out
            for task in range(*span)
        ]

    @functools.cached_property
    def _shuffled(self) -> list[int]:
        tasks = list(range(len(self)))
        random.Random(OFFICIAL_SEED).shuffle(tasks)
        return tasks


def _combinations(instruction: Instruction) -> int:
    return math.prod(map(len, instruction.product.options.values())) if instruction.options is None else 1


def _combination(product: Product, number: int) -> dict[str, str]:
    """Names are in alphabetical order, and the last one's value changes fastest."""
    chosen = {}
    for name in sorted(product.options, reverse=True):
        number, index = divmod(number, len(product.options[name]))
        chosen[name] = product.options[name][index]
    return dict(reversed(chosen.items()))


def _limit(price: float, seed: int) -> float:
    """The higher of two of the next four multiples of 10. From 980 dollars on there is none."""
    above = LIMITS[bisect.bisect_right(LIMITS, price) :][:4]
    return max(random.Random(seed).sample(above, 2)) if len(above) > 1 else math.inf
