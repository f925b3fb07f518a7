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
"""Gives each official set's positions in the original's shuffled list of goals."""
LIMITS = range(10, 1000, 10)


@dataclass(frozen=True)
class Goal:
    """Describes what one task asks for. The policy is shown `text`, and `limit` is the highest price that counts."""

    product: Product
    wish: str
    """Holds the instruction without the price, and without the options that a synthetic one adds."""
    text: str
    attributes: tuple[str, ...]
    options: tuple[tuple[str, str], ...]
    """Lists the wanted options as (name, value). The names are empty for a human instruction, which gives none."""
    limit: float


class Goals:
    """Numbers the tasks in the order of the products. Each is built on demand, since options combine into millions."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self._instructions = instructions
        self._firsts = [0, *itertools.accumulate(map(_combinations, instructions))]

    def __len__(self) -> int:
        return self._firsts[-1]

    def goal(self, task: int, price_seed: int) -> Goal:
        """Returns a task's goal, with the price limit that `price_seed` draws for it."""
        index = bisect.bisect_right(self._firsts, task) - 1
        instruction = self._instructions[index]
        product = instruction.product
        text = instruction.text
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
        """Returns the tasks of the official set `train`, `dev` or `test`."""
        return self._shuffled[OFFICIAL_SETS[name]]

    def without_variants(self, tasks: Sequence[int], held_out: Sequence[int]) -> Sequence[int]:
        """Returns `tasks` less those that differ from a held-out task only in their options."""
        tested = {bisect.bisect_right(self._firsts, task) for task in held_out}
        return [task for task in tasks if bisect.bisect_right(self._firsts, task) not in tested]

    def by_product(self, share: float, *, held_out: bool) -> Sequence[int]:
        """Returns one side of a split by product.

        A product's tasks stay together, since they differ in little more than a size.
        """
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
    """Returns combination `number` of a product's options.

    Names are sorted, and the last one's value changes fastest.
    """
    chosen = {}
    for name in sorted(product.options, reverse=True):
        number, index = divmod(number, len(product.options[name]))
        chosen[name] = product.options[name][index]
    return dict(reversed(chosen.items()))


def _limit(price: float, seed: int) -> float:
    """Draws a price limit: the higher of two of the next four multiples of 10.

    From 980 dollars on there is no limit.
    """
    above = LIMITS[bisect.bisect_right(LIMITS, price) :][:4]
    return max(random.Random(seed).sample(above, 2)) if len(above) > 1 else math.inf
