"""What a shop sells, and what its customers ask for."""

import random
from dataclasses import dataclass

from counterturn.envs.core.seeds import derive_seed


@dataclass(frozen=True, slots=True, kw_only=True)
class Product:
    asin: str
    title: str
    description: str
    features: tuple[str, ...]
    prices: tuple[float, ...]
    """One price, or the two ends of a range, in dollars."""
    options: dict[str, tuple[str, ...]]
    """The values on offer under each name, in lower case."""
    attributes: tuple[str, ...]
    """Known to the reward, and shown on no page."""
    query: str
    """The kind of product: the search by which it was collected."""
    categories: tuple[str, ...]

    def price(self, seed: int) -> float:
        """What a purchase costs. Pages show only the range."""
        return random.Random(derive_seed("price", seed, self.asin)).uniform(self.prices[0], self.prices[-1])


@dataclass(frozen=True, slots=True)
class Instruction:
    """A wish for a product, with no price in it yet."""

    product: Product
    text: str
    attributes: tuple[str, ...]
    options: tuple[str, ...] | None = None
    """None in a synthetic instruction, which stands for one task for each combination of the product's options."""


@dataclass(frozen=True)
class Catalogue:
    products: list[Product]
    instructions: list[Instruction]
