"""Detects an answer that lists several candidates, which a grader that matches by containment would pay in full."""

import re
from collections.abc import Sequence

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Kana and Chinese characters, each of which counts as a word."""
WORD = re.compile(rf"[{UNSPACED}]|\d+(?:\.\d+)+|[^\W\d_{UNSPACED}]+|\d+")
THOUSANDS = re.compile(r"(?<![\d,])\d{1,3}(?:,\d{3}){1,2}(?![\d]|,\d)")
FILLER = re.compile(r"a|an|and|answers?|are|as|at|be|by|for|from|in|is|it|its|of|on|s|the|they|to|was|were|with")
"""Words that make a sentence of an answer, and name no candidate."""
ITEM_NUMBER = re.compile(r"(?<!\S)(\d{1,2})[.)](?=\s)")
OPTION = re.compile(r"\b(?:[A-Z\d]\w*|\w+(?=,| or\b))|\bor (?:an? |the )?\w+")


def words(text: str) -> list[str]:
    """Splits a text into lower-case words and numbers, so that "$1,200.50" gives "1200.5" and "2km" gives two."""
    found = WORD.findall(THOUSANDS.sub(lambda match: match[0].replace(",", ""), text.casefold()))
    return [word.rstrip("0").rstrip(".") if word.count(".") == 1 else word for word in found]


def share_stated(answer: str, gold: Sequence[str], question: str = "", spare_words: int = 0) -> float:
    """Returns the share of the `gold` strings that `answer` states as whole words, or 0 if it lists other candidates.

    An answer may give one wrong candidate in place of each gold string that it lacks. So for the gold string "333",
    "It is 333" gives 1 and "111 222 333" gives 0. Candidates are of the gold strings' type: numbers, words or
    both. Fillers such as "the" are none, and nor are `spare_words` more words. Nor is what the answer repeats from
    `question`, apart from the question's options where a gold string is one of them.
    """
    answer = _without_item_numbers(answer)
    wanted = [words(text) for text in gold]
    asked = words(question)
    numbers = [word[0].isdigit() for phrase in wanted for word in phrase]
    # Between several numbers, a comma parts them and does not mark thousands.
    said = words(answer if len(gold) == 1 or _contains_any(words(answer), wanted) else answer.replace(",", " "))
    missing = [phrase for phrase in wanted if not _contains_any(said, [phrase])]
    others = {word for word in said if not FILLER.fullmatch(word)}
    others -= {word for phrase in wanted if phrase not in missing for word in phrase}
    if _contains_any(asked, wanted):
        others -= _outside_options(question)
    else:
        others -= set(asked)
    if all(numbers):
        others = {word for word in others if word[0].isdigit()}
        spare_words = 0
    elif not any(numbers):
        others = {word for word in others if not word[0].isdigit()}
    return 1 - len(missing) / len(wanted) if len(others) <= sum(map(len, missing)) + spare_words else 0.0


def unseen_numbers(text: str, shown: str) -> set[str]:
    """Returns the numbers in `text` that are nowhere in `shown`, which its writer therefore computed or guessed."""
    return {word for word in words(text) if word[0].isdigit()} - set(words(shown))


def _without_item_numbers(answer: str) -> str:
    """Takes the 1., 2. and so on out of a numbered list, where they are no candidates."""
    numbers = [int(number) for number in ITEM_NUMBER.findall(answer)]
    return ITEM_NUMBER.sub(" ", answer) if len(numbers) > 1 and numbers == [*range(1, len(numbers) + 1)] else answer


def _outside_options(question: str) -> set[str]:
    """Returns the words of a question that are unlikely to be its options: no names, numbers or neighbours of "or"."""
    return set(words(question)) - set(words(" ".join(OPTION.findall(question))))


def _contains_any(text: list[str], phrases: Sequence[list[str]]) -> bool:
    return any(f" {' '.join(phrase)} " in f" {' '.join(text)} " for phrase in phrases)
