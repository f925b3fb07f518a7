"""Cuts a document into numbered passages, searches them, and checks claims against them."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from counterturn.envs.toolkit.bm25 import BM25, terms
from counterturn.envs.toolkit.candidates import UNSPACED

WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
SENTENCE_END = re.compile(r"(?<=[.!?]\s)|(?<=[。！？\n])")  # noqa: RUF001
SUPPORTED_SHARE = 0.8


def supports(passages: Iterable[str], claim: str) -> bool:
    """Returns whether most of the claim's words are in the passages. The right answer plays no part in this."""
    wanted = set(terms(claim))
    return bool(wanted) and len(wanted.intersection(terms(" ".join(passages)))) >= SUPPORTED_SHARE * len(wanted)


def cut(text: str, size: int) -> list[str]:
    """Cuts text into passages of at most `size` characters, at the ends of sentences where possible."""
    passages = [""]
    for piece in _pieces(text, size):
        if len(passages[-1]) + len(piece) > size:
            passages.append("")
        passages[-1] += piece
    return [passage.strip() for passage in passages if passage.strip()]


def _pieces(text: str, size: int) -> Iterator[str]:
    for sentence in SENTENCE_END.split(text):
        start = 0
        while len(sentence) - start > size:
            end = sentence.rfind(" ", start, start + size) + 1 or start + size
            yield sentence[start:end]
            start = end
        yield sentence[start:]


class Document:
    """Holds passages named P1, P2, ..., and a BM25 index that is built at the first search."""

    def __init__(self, passages: Sequence[str]) -> None:
        self.passages = {f"P{number}": text for number, text in enumerate(passages, 1)}
        self._names = list(self.passages)

    def search(self, query: str, count: int) -> list[str]:
        """Returns the ids of the best passages by BM25 that share a word with the query.

        Ties keep the document's order.
        """
        return [self._names[hit] for hit in self._index.best(query, count)]

    def preview(self, name: str, query: str, words: int) -> str:
        """Returns the first `words` words of the passage's sentence that shares most terms with the query."""
        wanted = set(terms(query))
        sentence = max(SENTENCE_END.split(self.passages[name]), key=lambda text: len(wanted.intersection(terms(text))))
        ends = [word.end() for word in WORD.finditer(sentence)][:words]
        return sentence[: max(ends, default=0)].strip()

    def count(self, phrase: str) -> int:
        """Returns how often a phrase occurs in the document, ignoring case and punctuation."""
        wanted = terms(phrase)
        words = terms(" ".join(self.passages.values()))
        return sum(words[at : at + len(wanted)] == wanted for at, word in enumerate(words) if [word] == wanted[:1])

    @functools.cached_property
    def _index(self) -> BM25:
        return BM25(self.passages.values())
