"""Opens the shop that a recipe names. All instances in a process share it."""

import importlib.util
import threading
from pathlib import Path

from counterturn.envs.benchmarks.webshop.generated import generate
from counterturn.envs.benchmarks.webshop.goals import Goals
from counterturn.envs.benchmarks.webshop.products import Catalogue
from counterturn.envs.benchmarks.webshop.search import Index
from counterturn.envs.benchmarks.webshop.sources import Kind, Sources, find_sources, read_catalogue
from counterturn.envs.core.errors import require
from counterturn.envs.core.sharing import shared


class Shop:
    """Holds a catalogue's products, its tasks and its search index. It keeps no state of an episode."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.products = catalogue.products
        self.goals = Goals(catalogue.instructions)
        self._index: Index | None = None
        self._indexing = threading.Lock()

    def index(self) -> Index:
        """Returns the search index. It is built on first use, since a process that only splits the tasks needs none."""
        with self._indexing:
            self._index = self._index or Index(self.products)
            return self._index


def open_shop(data: Path | None, kind: Kind | None) -> Shop:
    """Returns the shop for the files in `data`, or the generated one.

    By default it takes human instructions if any exist.
    """
    require(
        all(map(importlib.util.find_spec, ("bm25s", "rapidfuzz"))),
        "env.name=webshop needs bm25s and rapidfuzz. Install them: pip install 'counterturn[webshop]'",
    )
    require(data or kind != "human", "The generated catalogue has no human instructions. Give env.data.")
    sources = find_sources(data) if data else None
    return _shop(sources, kind or ("human" if sources and sources.human else "synthetic"))


@shared
def _shop(sources: Sources | None, kind: Kind) -> Shop:
    return Shop(read_catalogue(sources, kind) if sources else generate())
