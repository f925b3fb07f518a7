"""Ranks texts for a query by BM25."""

import logging
import re
from collections.abc import Callable, Iterable

import numpy as np

from counterturn.envs.toolkit.candidates import UNSPACED

TERM = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


def terms(text: str) -> list[str]:
    """Splits a text into lower-case words. Each kana or Chinese character is a word."""
    return TERM.findall(text.casefold())


def stop_words() -> frozenset[str]:
    """Returns the English stop words of bm25s."""
    import bm25s  # Here, since it is an extra, and slow to import.

    return frozenset(bm25s.stopwords.STOPWORDS_EN)


class BM25:
    """Owns the BM25 index of a fixed list of texts."""

    def __init__(
        self, texts: Iterable[str], split: Callable[[str], list[str]] = terms, k1: float = 1.5, b: float = 0.75
    ) -> None:
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # Its import sets DEBUG.
        self._split = split
        self._ids = {"": 0}
        documents = [[self._ids.setdefault(term, len(self._ids)) for term in split(text)] or [0] for text in texts]
        self._index = bm25s.BM25(k1=k1, b=b, method="lucene")
        self._index.index((documents, self._ids), show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """Returns the indices of the best `count` texts that share a term with the query. Ties keep their order."""
        if not (ids := [self._ids[term] for term in self._split(query) if term in self._ids]):
            return []
        scores = self._index.get_scores_from_ids(ids)
        hits = np.flatnonzero(scores > 0)
        if len(hits) > count:
            hits = hits[scores[hits] >= np.partition(scores[hits], -count)[-count]]
        return [int(hit) for hit in hits[np.argsort(-scores[hits], kind="stable")[:count]]]
