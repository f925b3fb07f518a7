"""Scores a purchase: type factor × (attributes met + options met + price met) / (attributes + options + 1)."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from counterturn.envs.benchmarks.webshop.goals import Goal
from counterturn.envs.benchmarks.webshop.products import Product

SIMILARITY = 85
COLORS = re.compile(
    r"\b(beige|black|blue|brown|gold|gray|green|grey|khaki|navy|orange|pink|purple|red|silver|white|yellow)\b"
)
TITLE_WORD = re.compile(r"[^\W_]+(?:\.[^\W_]+)*")
NOT_NOUNS = re.compile(
    r"[\d.]+|\w|an|and|all|as|at|by|for|from|in|into|is|it|no|non|not|of|on|one|or|the|to|up|with|without|you|your"
)
"""Matches the words of a title that are not nouns. Almost every other one is, or is tagged as one for its capital."""


@dataclass(frozen=True)
class Score:
    """Holds the parts of a purchase's reward: what was met of the attributes, options and price, out of `asked`."""

    type_factor: float
    attributes: int
    options: int
    price: bool
    asked: int

    @property
    def reward(self) -> float:
        """Returns the share of the requirements that were met, times the type factor."""
        return self.type_factor * (self.attributes + self.options + self.price) / self.asked


def score(goal: Goal, product: Product, chosen: Collection[str], price: float) -> Score:
    """Scores the purchase of `product` at `price`, with the `chosen` option values, against the goal."""
    texts = [text.lower() for text in (product.title, " ".join(product.features), product.description)]
    return Score(
        type_factor=type_factor(goal.product, product),
        attributes=sum(
            any(similar(wanted, found) for found in product.attributes) or any(wanted.lower() in text for text in texts)
            for wanted in goal.attributes
        ),
        options=sum(any(same_option(*wanted, value) for value in chosen) for wanted in goal.options),
        price=price <= goal.limit,
        asked=len(goal.attributes) + len(goal.options) + 1,
    )


def type_factor(wanted: Product, bought: Product) -> float:
    """Returns 0, 0.1, 0.5 or 1 for how far the purchase is the right kind of product.

    The titles decide first, even within one category.
    """
    nouns = _nouns(wanted.title)
    shared = len(set(nouns).intersection(_nouns(bought.title))) / len(nouns) if nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    related = wanted.query == bought.query or len(set(wanted.categories).intersection(bought.categories)) >= 2
    return 1.0 if related or shared > 0.2 else 0.5


def same_option(name: str, wanted: str, chosen: str) -> bool:
    """Returns whether a chosen value counts as the wanted one.

    A value that names a colour counts as that colour alone, so "sky blue" passes for "navy blue".

    The original compares a synthetic instruction's option together with its name. That makes it stricter than a human
    instruction's: "x-large" passes for "large", but not for "size large".
    """
    target = f"{name} {wanted}" if name and not COLORS.fullmatch(wanted) else _color(wanted)
    return wanted == chosen or similar(target, _color(chosen))


def similar(first: str, second: str) -> bool:
    """Returns whether two texts match fuzzily, as "large" and "x-large" do: one's words are all in the other."""
    from rapidfuzz import fuzz, utils  # Imported late, so that a recipe can be read without the extra.

    ratio = fuzz.token_set_ratio(first, second, processor=utils.default_process)
    return first == second or round(ratio) > SIMILARITY


def _color(value: str) -> str:
    return min(COLORS.findall(value), default=value)


def _nouns(title: str) -> list[str]:
    return [word for word in TITLE_WORD.findall(title.lower()) if not NOT_NOUNS.fullmatch(word)]
