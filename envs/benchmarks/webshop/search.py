"""Ranks products for a query by BM25."""

import functools
import re
from collections.abc import Sequence

from counterturn.envs.benchmarks.webshop.products import Product
from counterturn.envs.toolkit.bm25 import BM25, stop_words

MAX_RESULTS = 50
WORD = re.compile(r"\w+(?:['.]\w+)*")
ENDINGS = ((r"'s$|(?<=\w\w[^s])s$", ""), (r"(?<=\w\w)y$", "i"), (r"(?<=\w{3})e$", ""))
"""Applied in turn, these make a plural equal its singular: batteries and battery, boxes and box, cases and case."""


class Index:
    """Holds the products' BM25 index.

    `search(query)` returns up to `MAX_RESULTS` products, best first, and is cached.
    """

    def __init__(self, products: Sequence[Product]) -> None:
        self._products = products
        self._stop_words = stop_words()
        # Pyserini's defaults, which the original uses.
        self._bm25 = BM25(map(_document, products), self._terms, k1=0.9, b=0.4)
        # Every page of results needs its search again, and so do a group's other episodes.
        self.search = functools.lru_cache(4096)(self._search)

    def _search(self, query: str) -> tuple[Product, ...]:
        return tuple(self._products[hit] for hit in self._bm25.best(query, MAX_RESULTS))

    def _terms(self, text: str) -> list[str]:
        return [_stem(word) for word in WORD.findall(text.lower()) if word not in self._stop_words]


@functools.lru_cache(2**16)
def _stem(word: str) -> str:
    for ending, replacement in ENDINGS:
        word = re.sub(ending, replacement, word)
    return word


def _document(product: Product) -> str:
    """Returns the text of the fields that the original indexes. Of the features, that is only the first."""
    options = (word for name, values in product.options.items() for word in (name, *values))
    return " ".join((product.title, product.description, *product.features[:1], *options))
