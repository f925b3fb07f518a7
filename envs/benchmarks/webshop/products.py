"""Defines the shop's products, and the instructions that ask for them."""

import random
from dataclasses import dataclass

from counterturn.envs.core.seeds import derive_seed


@dataclass(frozen=True, slots=True, kw_only=True)
class Product:
    """Holds the fields of a product that the pages, the search and the reward use. `asin` is its id."""

    asin: str
    title: str
    description: str
    features: tuple[str, ...]
    prices: tuple[float, ...]
    """Holds one price, or the two ends of a range, in dollars."""
    options: dict[str, tuple[str, ...]]
    """Maps each option's name to the values on offer, in lower case."""
    attributes: tuple[str, ...]
    """The reward reads these attributes, and no page shows them."""
    query: str
    """Gives the kind of product, as the search query by which it was collected."""
    categories: tuple[str, ...]

    def price(self, seed: int) -> float:
        """Returns what a purchase costs, which `seed` draws from the range. Pages show only the range."""
        return random.Random(derive_seed("price", seed, self.asin)).uniform(self.prices[0], self.prices[-1])


@dataclass(frozen=True, slots=True)
class Instruction:
    """Holds a customer's request for a product, before a price limit is added."""

    product: Product
    text: str
    attributes: tuple[str, ...]
    options: tuple[str, ...] | None = None
    """It is None in a synthetic instruction, which stands for one task for each combination of the product's options.
    """


@dataclass(frozen=True)
class Catalogue:
    """Holds all of a shop's products and instructions."""

    products: list[Product]
    instructions: list[Instruction]
