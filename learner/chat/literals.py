"""Reads a call's arguments where they are written as literals: in JSON, as a Python call, or in Gemma's notation.

Each reader takes a text and a position. It returns the value and where it ends, or raises one of `UNREADABLE`.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

Literal = Callable[[str, int], tuple[Any, int]]

SPACE = re.compile(r"\s*")
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
WORD = re.compile("|".join(WORDS))
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
STRING = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*)\1""", re.DOTALL)
"""The group repeats with `*`, since Python before 3.11.5 matches a group with `*+` wrongly."""
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", **{character: character for character in "\\\"'/"}}
KEYWORD = re.compile(r"""[^=(),"'\n]+(?==)""")
VERBATIM = re.compile(rf"""(["'])(.*?)\1(?=,\s*{KEYWORD.pattern}|\)\s*(?:[\]<]|,\s*[\w.-]+\(|\Z))""", re.DOTALL)
"""A string in which nothing is escaped. It ends at a quotation mark after which the call's syntax goes on."""
BARE_KEY = re.compile(r"[^:,{}\[\]]*(?=:)")


def expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    """Matches a pattern at a position, or raises `ValueError`."""
    if not (found := pattern.match(text, at)):
        raise ValueError
    return found


def json_at(text: str, at: int) -> tuple[Any, int]:
    """Reads JSON. The JSON decides where it ends, so a string may spell any tag."""
    return json.JSONDecoder().raw_decode(text, _skip(text, at))


def keywords_at(text: str, at: int, escaped: bool) -> tuple[Any, int]:
    """Reads `(word="cat", year=7)`. `escaped` says whether a backslash in an argument that is a string escapes."""

    def value(text: str, at: int) -> tuple[Any, int]:
        if not escaped and (found := VERBATIM.match(text, at)):
            return found[2], found.end()
        return _value_at(text, at, "")

    pairs, at = _items_at(text, _skip(text, at), "()", partial(_pair_at, key=KEYWORD, sign="=", value=value, quote=""))
    return dict(pairs), at


def quoted_at(text: str, at: int, quote: str) -> tuple[Any, int]:
    """Reads `{word:QcatQ,year:7}`, where the token `quote` stands for each Q and nothing is escaped."""
    return _value_at(text, _skip(text, at), quote)


def _skip(text: str, at: int) -> int:
    return expect(SPACE, text, at).end()


def _value_at(text: str, at: int, quote: str) -> tuple[Any, int]:
    value = partial(_value_at, quote=quote)
    if text.startswith("{", at):
        pairs, at = _items_at(text, at, "{}", partial(_pair_at, key=BARE_KEY, sign=":", value=value, quote=quote))
        return dict(pairs), at
    if text.startswith("[", at):
        return _items_at(text, at, "[]", value)
    if word := WORD.match(text, at):
        return WORDS[word[0]], word.end()
    if number := NUMBER.match(text, at):
        return json.loads(number[0]), number.end()
    return _string_at(text, at, quote)


def _string_at(text: str, at: int, quote: str) -> tuple[str, int]:
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    found = expect(STRING, text, at)
    string = ESCAPE.sub(
        lambda escape: chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else ESCAPED.get(escape[1], escape[0]),
        found[2],
    )
    return string.encode("utf-16", "surrogatepass").decode("utf-16"), found.end()  # JSON spells an emoji as a pair.


def _pair_at(text: str, at: int, key: re.Pattern[str], sign: str, value: Literal, quote: str) -> tuple[Any, int]:
    if text.startswith((quote or '"', '"', "'"), at):
        name, at = _string_at(text, at, quote)
    else:
        found = expect(key, text, at)
        name, at = found[0].strip(), found.end()
    if not text.startswith(sign, at := _skip(text, at)):
        raise ValueError
    item, at = value(text, _skip(text, at + 1))
    return (name, item), at


def _items_at(text: str, at: int, brackets: str, item: Literal) -> tuple[list[Any], int]:
    """Reads items with commas between them, inside a pair of brackets."""
    if not text.startswith(brackets[0], at):
        raise ValueError
    items = []
    at = _skip(text, at + 1)
    while not text.startswith(brackets[1], at):
        value, at = item(text, at)
        items.append(value)
        if text.startswith(",", at := _skip(text, at)):
            at = _skip(text, at + 1)
        elif not text.startswith(brackets[1], at):
            raise ValueError
    return items, at + 1
