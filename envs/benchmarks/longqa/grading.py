"""Scores answers. docs/benchmarks/longqa.md says which metrics are a benchmark's own."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from counterturn.envs.benchmarks.longqa.actions import PASSAGE_ID
from counterturn.envs.benchmarks.longqa.question import Metric
from counterturn.envs.toolkit.bm25 import terms
from counterturn.envs.toolkit.candidates import share_stated

ARTICLES = ("a", "an", "the")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
NUMBER = re.compile(r"\d+")
LABEL = re.compile(r"\(?([A-Z]|\d)(?:[.):].*)?", re.IGNORECASE)
OTHER_LABEL = re.compile(r"(?:[.):,;]|\bor|\band)\s+\(?[A-D\d](?:\)|[.:]\s)|\bor\s+[A-D\d]\W*$")
"""Matches a second option after the first, as in `A. a maid, B. the cook` or `(A) or (B)`."""


def exact(answer: str, gold: Sequence[str]) -> float:
    """Returns 1 if the answer has a gold answer's words and no others, so that a list of candidates earns 0."""
    return float(terms(answer) in map(terms, gold))


def all_substrings(answer: str, gold: Sequence[str]) -> float:
    """Returns the share of the gold strings that the answer contains, which is RULER's metric."""
    return sum(reference.lower() in answer.lower() for reference in gold) / len(gold)


def any_substring(answer: str, gold: Sequence[str]) -> float:
    """Returns 1 if the answer contains any gold string. In RULER's two QA tasks, those are alternatives."""
    return float(all_substrings(answer, gold) > 0)


def word_f1(answer: str, gold: Sequence[str]) -> float:
    """Returns the best F1 over words against any gold answer, ignoring case, punctuation and articles."""
    return max(_f1(_words(answer), _words(reference)) for reference in gold)


def character_f1(answer: str, gold: Sequence[str]) -> float:
    """Returns the best F1 over characters against any gold answer, for Chinese."""
    return max(_f1("".join(terms(answer)), "".join(terms(reference))) for reference in gold)


def choice(answer: str, gold: Sequence[str]) -> float:
    """Returns 1 if the answer is the right option's label, written as `B`, `(B)` or `B. its text`."""
    label = LABEL.fullmatch(answer)
    return float(label is not None and label[1].upper() in gold)


def order(answer: str, gold: Sequence[str]) -> float:
    """Returns 1 if the answer has a gold answer's numbers in the same order, whatever stands between them."""
    return float(NUMBER.findall(answer) in map(NUMBER.findall, gold))


def most_for_a_list(metric: Metric, answer: str, gold: Sequence[str], question: str) -> float:
    """Returns the cap on an answer's score under which listing candidates earns no more than guessing one of them.

    RULER's containment and a choice are capped at 0 for a list. F1 cannot tell a list from a wordy answer, and is
    capped at its precision: one right name among four then earns 1/4, where F1 would pay 2/5.
    """
    if metric in (all_substrings, any_substring):
        if not any(map(PASSAGE_ID.search, gold)):
            answer = PASSAGE_ID.sub(" ", answer)
        alternatives = [gold] if metric is all_substrings else [[reference] for reference in gold]
        return max(share_stated(answer, references, question) for references in alternatives)
    if metric in (word_f1, character_f1):
        split = _words if metric is word_f1 else lambda text: list("".join(terms(text)))
        given = Counter(split(answer))
        return max((given & Counter(split(reference))).total() for reference in gold) / max(1, given.total())
    return float(metric is not choice or not OTHER_LABEL.search(answer))


def _words(text: str) -> list[str]:
    return [word for word in text.lower().translate(NO_PUNCTUATION).split() if word not in ARTICLES]


def _f1(given: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(gold)).total()
    return 2 * shared / (len(given) + len(gold)) if shared else 0.0
