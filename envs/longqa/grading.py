"""How an answer is scored. docs/longqa.md says which metrics are a benchmark's own."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from counterturn.envs.bm25 import terms

ARTICLES = ("a", "an", "the")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
NUMBER = re.compile(r"\d+")
LABEL = re.compile(r"\(?([A-Z]|\d)(?:[.):].*)?", re.IGNORECASE)


def exact(answer: str, gold: Sequence[str]) -> float:
    """The same words and no others, so that listing every candidate earns nothing."""
    return float(terms(answer) in map(terms, gold))


def all_substrings(answer: str, gold: Sequence[str]) -> float:
    """RULER's share of the gold strings that the answer contains."""
    return sum(own.lower() in answer.lower() for own in gold) / len(gold)


def any_substring(answer: str, gold: Sequence[str]) -> float:
    """For RULER's two QA tasks, whose gold strings are alternatives."""
    return float(all_substrings(answer, gold) > 0)


def word_f1(answer: str, gold: Sequence[str]) -> float:
    return max(_f1(_words(answer), _words(own)) for own in gold)


def character_f1(answer: str, gold: Sequence[str]) -> float:
    return max(_f1("".join(terms(answer)), "".join(terms(own))) for own in gold)


def choice(answer: str, gold: Sequence[str]) -> float:
    """One label, as in `B`, `(B)` or `B. its text`."""
    label = LABEL.fullmatch(answer)
    return float(label is not None and label[1].upper() in gold)


def order(answer: str, gold: Sequence[str]) -> float:
    """The same numbers in the same order, whatever stands between them."""
    return float(NUMBER.findall(answer) in map(NUMBER.findall, gold))


def _words(text: str) -> list[str]:
    return [word for word in text.lower().translate(NO_PUNCTUATION).split() if word not in ARTICLES]


def _f1(given: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(gold)).total()
    return 2 * shared / (len(given) + len(gold)) if shared else 0.0
