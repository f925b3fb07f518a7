"""Answers questions that compare one column with values, by rule. Any other question is left unanswered."""

import operator
import re
from collections.abc import Callable
from decimal import Decimal

from counterturn.envs.data.table import Row, Table

Predicate = Callable[[Row], bool | None]
"""Says whether a question holds for a row. It gives None where that is undefined, as for "over 40" of an empty cell."""
Words = tuple[str, ...]
Test = Callable[[Words], bool | None]

LONGEST_QUESTION = 400
"""Only this many characters at the end of a question are read."""
WORD = re.compile(
    r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?!\w)|[^\W_]+"
    r"|[<>!]=|(?<=\w)-(?![\w-])|[^\s_,.'’\"“”`*?？!:;()-]"  # noqa: RUF001
)
NUMBER = re.compile(r"-?[\d,]+(?:\.\d+)?")
OPENERS = {"is", "are", "does", "do", "was", "has"}
FILLERS = OPENERS | set(
    "the a an their his her its your my this that s it he she they you person row target candidate individual "  # noqa: SIM905
    "secret hidden chosen picked value column have of".split()
)
COMPARISONS: dict[Callable[[Decimal, Decimal], bool], str] = {
    operator.gt: "over #|above #|greater than #|more than #|higher than #|larger than #|older than #|exceed #|> #",
    operator.ge: "at least #|greater than or equal to #|>= #|≥ #|# or more|# or over|# or above|# or higher|# or older",
    operator.lt: "under #|below #|less than #|fewer than #|lower than #|smaller than #|younger than #|< #",
    operator.le: "at most #|less than or equal to #|<= #|≤ #|# or less|# or under|# or below|# or fewer|# or younger",
}
PHRASES = {tuple(phrase.split()): compare for compare, phrases in COMPARISONS.items() for phrase in phrases.split("|")}
EQUALS = (("equal", "to"), ("equals",), ("exactly",), ("either",), ("=",))


def words(text: str) -> Words:
    """Splits text into lower-case words, numbers and symbols.

    `Never-married` becomes "never married", and 40.0 becomes 40.
    """
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", text.casefold())
    found = (word.replace(",", "") if NUMBER.fullmatch(word) else word for word in WORD.findall(text))
    return tuple(word.rstrip("0").rstrip(".") if "." in word else word for word in found)


def _number(value: Words) -> Decimal | None:
    return Decimal(value[0]) if len(value) == 1 and NUMBER.fullmatch(value[0]) else None


class Oracle:
    """Parses English yes/no questions about one table into predicates on its rows. It keeps no state of an episode."""

    def __init__(self, table: Table) -> None:
        self._names = [words(column) for column in table.columns]
        self._words = {cell: words(cell) or ("empty",) for row in table.rows for cell in row}
        self._values = [{self._words[cell] for cell in column} for column in zip(*table.rows, strict=True)]

    def identity(self, row: Row) -> str:
        """Returns a key that is equal for rows which no question can tell apart."""
        return "\n".join(" ".join(self._words[cell]) for cell in row)

    def understand(self, action: str) -> Predicate | None:
        """Returns the predicate that the action's last question asks about, or None if its meaning is not certain."""
        text = action[: max(action.rfind("?"), action.rfind("？")) + 1] or action  # noqa: RUF001
        line = text.strip().rpartition("\n")[2][-LONGEST_QUESTION:]
        # Values may hold full stops ("St. Louis"), so each place where a sentence may start is tried.
        for start in (0, *(match.end() for match in re.finditer(r"[.!?:]\s", line))):
            if predicate := self._sentence(words(line[start:])):
                return predicate
        return None

    def _sentence(self, sentence: Words) -> Predicate | None:
        if not sentence or sentence[0] not in OPENERS:
            return None
        rests = _without_fillers(sentence[1:])
        for rest in rests:
            named = [column for column, name in enumerate(self._names) if rest[: len(name)] == name]
            # The longest name first: "education num" before "education".
            for column in sorted(named, key=lambda column: -len(self._names[column])):
                if test := self._test(column, rest[len(self._names[column]) :]):
                    return self._predicate(column, test)
        for rest in rests:
            # "Is the person a nurse?" names no column, and is certain if only one has that value.
            holders = [column for column, values in enumerate(self._values) if rest in values]
            if len(holders) == 1 and _number(rest) is None:
                return self._predicate(holders[0], rest.__eq__)
        return None

    def _predicate(self, column: int, test: Test) -> Predicate:
        return lambda row: test(self._words[row[column]])

    def _test(self, column: int, phrase: Words) -> Test | None:
        for rest in _without_fillers(phrase):
            if rest in self._values[column]:
                return rest.__eq__
            if test := _comparison(rest) or self._one_of(column, rest):
                return test
            if rest[:1] in (("not",), ("!=",)) and (positive := self._test(column, rest[1:])):
                return _negated(positive)
            for lead in EQUALS:
                if rest[: len(lead)] == lead:
                    return self._test(column, rest[len(lead) :])
        return None

    def _one_of(self, column: int, phrase: Words) -> Test | None:
        options = {tuple(option.split()) for option in " ".join(phrase).split(" or ")}
        if all(option in self._values[column] or _number(option) is not None for option in options):
            return options.__contains__
        return None


def _without_fillers(phrase: Words) -> list[Words]:
    """Returns the phrase with 0, 1, 2, ... leading filler words removed, since a name or a value may be such a word."""
    fillers = next((index for index, word in enumerate(phrase) if word not in FILLERS), len(phrase))
    return [phrase[skip:] for skip in range(fillers + 1)]


def _negated(test: Test) -> Test:
    return lambda value: None if (holds := test(value)) is None else not holds


def _comparison(phrase: Words) -> Test | None:
    bounds = [Decimal(word) for word in phrase if NUMBER.fullmatch(word)]
    shape = tuple("#" if NUMBER.fullmatch(word) else word for word in phrase)
    if shape == ("between", "#", "and", "#") and len(bounds) == 2:
        return lambda value: None if (cell := _number(value)) is None else min(bounds) <= cell <= max(bounds)
    if shape in PHRASES and len(bounds) == 1:
        return lambda value: None if (cell := _number(value)) is None else PHRASES[shape](cell, bounds[0])
    return None
