"""Searches a local file of documents, by a BM25 of its own, since a gym's interpreter need not have bm25s."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path

from counterturn.envs.core.errors import require
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.files import json_objects
from counterturn.envs.toolkit.search_service import Hit

PASSAGE = 100
"""Documents are cut into passages of this many words, each of which is found by itself."""
SATURATION = 1.2
"""This is BM25's k1."""
LENGTH_WEIGHT = 0.75
"""This is BM25's b."""


class Documents:
    """Holds the passages of a JSON Lines file, and their inverted index."""

    def __init__(self, path: Path) -> None:
        self.passages: list[Hit] = []
        for where, document in json_objects(path):
            require(isinstance(document.get("text"), str), f'{where} has no "text".')
            title = str(document.get("title") or "")
            words = document["text"].split()
            self.passages += [(title, " ".join(words[at : at + PASSAGE])) for at in range(0, len(words), PASSAGE)]
        self.lengths: list[int] = []
        self.postings: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, passage in enumerate(self.passages):
            terms = Counter(_terms(" ".join(passage)))
            self.lengths.append(terms.total())
            for term, count in terms.items():
                self.postings[term].append((index, count))
        require(self.postings, f"{path} has no documents.")
        self.mean_length = sum(self.lengths) / len(self.lengths)

    def find(self, query: str, count: int) -> list[Hit]:
        """Returns the best `count` passages by BM25, each as a title and a text. Ties keep the file's order."""
        scores: dict[int, float] = defaultdict(float)
        for term in dict.fromkeys(_terms(query)):
            postings = self.postings.get(term, [])
            rarity = math.log(1 + (len(self.passages) - len(postings) + 0.5) / (len(postings) + 0.5))
            for index, times in postings:
                length = 1 - LENGTH_WEIGHT + LENGTH_WEIGHT * self.lengths[index] / self.mean_length
                scores[index] += rarity * times / (times + SATURATION * length)
        return [self.passages[index] for index in sorted(scores, key=lambda hit: (-scores[hit], hit))[:count]]


@shared
def load_documents(path: Path) -> Documents:
    """Reads and indexes a file once for all instances in a process."""
    return Documents(path)


def _terms(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
