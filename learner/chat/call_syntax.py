"""Works out how to read a model's tool calls, from how its chat template writes a few examples.

The markup between the known parts of the examples becomes the patterns of a reader. A syntax is accepted only if it
reads the examples back.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from counterturn.envs.toolkit.calls import UNREADABLE, json_call
from counterturn.learner.chat.call_readers import (
    NAME,
    JsonCalls,
    NamedCalls,
    Reader,
    TaggedCalls,
    after_tag,
    whole_action,
)
from counterturn.learner.chat.literals import Literal, json_at, keywords_at, quoted_at
from counterturn.learner.chat.tool_calls import EXAMPLE, Call, Syntax, Tools
from counterturn.learner.control_tokens import THINK, THOUGHT

Writer = Callable[[list[Call], int], str]
"""Returns how the template writes calls in a turn of some number, or an empty text if it cannot write them."""

BARE: Call = ("go_on", {})
TYPED: Call = ("look_up", {"word": "cat", "year": 7})
NULL: Call = ("look_up", {"word": None})
REQUIRED: list[list[Call]] = [[EXAMPLE], [BARE], [("find", {"word": "a b", "year": 8})], [TYPED, BARE, EXAMPLE]]
"""A syntax must read each of these that the template can write."""
AWKWARD: list[list[Call]] = [[("find", {"word": word})] for word in ("a\\n\nb", 'it\'s "c"')]
"""These choose among syntaxes that differ in their escapes. Some templates write them in a way that none can read."""
SCHEMA = {"properties": {"word": {"type": "string"}, "year": {"type": "integer"}}}
TOOLS: Tools = [{"name": name, "parameters": SCHEMA} for name in ("look_up", "find")]

NEVER = "(?!)"
TAG = re.compile(r"<.*>|\w", re.DOTALL)
CALL_ID = re.compile(r"\[CALL_ID\]\w+")
QUOTE = re.compile(r"word:(<[^<>]+>)cat\1")


def syntax_of(write: Writer, tokenizer: Any) -> Syntax | None:
    """Returns the syntax that reads the template's calls back, or None if there is none.

    Where none follows from the markup, the tokenizer's own `response_template` is tried.
    """

    def reads(syntax: Syntax, calls: list[Call]) -> bool:
        # In another turn the ids differ, so a syntax that took an id for markup fails.
        return not (text := write(calls, 1)) or syntax(text, TOOLS)[1] == calls

    if not (example := write([EXAMPLE], 0)):
        return None
    candidates = [*_json_syntaxes(example), *_named_syntaxes(write), *_tagged_syntaxes(write)]
    sound = [syntax for syntax in candidates if all(reads(syntax, calls) for calls in REQUIRED)]
    if sound:
        return max(sound, key=lambda syntax: sum(reads(syntax, calls) for calls in AWKWARD))
    declared = partial(_parse_response, tokenizer)
    has_parser = getattr(tokenizer, "response_template", None)
    return declared if has_parser and all(reads(declared, calls) for calls in REQUIRED) else None


def quote_of(example: str) -> str:
    """Returns the token that a template writes around strings, as Gemma's do, given how it wrote `EXAMPLE`."""
    return found[1] if (found := QUOTE.search(example)) else ""


def _json_syntaxes(example: str) -> Iterator[Syntax]:
    """Yields the syntax in which a call is one JSON object, if the example holds one."""
    for start in re.finditer(r"\[\s*\{|\{", example):
        with suppress(*UNREADABLE):
            opening, closing = example[: start.start()], example[json_at(example, start.start())[1] :]
            yield _syntax(opening, JsonCalls(re.compile(_loose(closing)), tagged=bool(TAG.search(opening))))
            return


def _named_syntaxes(write: Writer) -> Iterator[Syntax]:
    """Yields the syntaxes in which the name is followed by all the arguments as one literal."""
    one, two = write([EXAMPLE], 0), write([EXAMPLE, BARE], 0)
    if not (found := re.fullmatch(rf"(.*){EXAMPLE[0]}([^({{]*)[({{].*", one, re.DOTALL)):
        return
    # Mistral's models may write an id of their own choice, or none.
    name = re.compile(rf"\s*({NAME})(?:{CALL_ID.pattern})?{_loose(CALL_ID.sub('', found[2]))}")
    literals: list[Literal] = [json_at, partial(keywords_at, escaped=True), partial(keywords_at, escaped=False)]
    for literal in [partial(quoted_at, quote=quote)] if (quote := quote_of(one)) else literals:
        with suppress(*UNREADABLE):
            end = literal(one, found.end(2))[1]
            more = _loose(two[end:].rpartition(BARE[0])[0]) if two else NEVER
            yield _syntax(found[1], NamedCalls(name, literal, re.compile(f"{_loose(one[end:])}|(?P<more>{more})")))


def _tagged_syntaxes(write: Writer) -> Iterator[Syntax]:
    """Yields the syntax in which each argument has its own tags, if the examples have any."""
    one = _markup(write([EXAMPLE], 0), "look_up", "word", "cat")
    typed = _markup(write([TYPED], 0), "look_up", "word", "cat", "year", "7")
    bare = _markup(write([BARE], 0), "go_on")
    if not (one and typed and bare and all(">" in markup for markup in one[1:])):
        return
    opening, first_key, before_text, end = one
    next_key, before_number = typed[3:5]
    call_after_value = _markup(write([EXAMPLE, BARE], 0), "cat", "go_on")
    call_after_name = _markup(write([BARE, EXAMPLE], 0), "go_on", "look_up")

    key = rf"(?P<key>[^<>\n]*)(?:{_before_value(before_text)}|(?P<json>{_before_value(before_number)}))"
    more = _loose(call_after_name[1]) if call_after_name else NEVER
    after_name = f"{_loose(first_key)}{key}|{_loose(bare[1])}|(?P<more>{more})"
    more = _after_value(call_after_value[1]) if call_after_value else NEVER
    another = rf"{_tight(opening)}\s*{NAME}(?:{_loose(first_key)}|{_loose(bare[1])})"
    after_value = f"{_after_value(next_key)}{key}|{_after_value(end)}|(?P<more>{more})|(?P<unclosed>{another})"
    marks_types, python_words = before_text != before_number, "null" not in write([NULL], 0)
    one_line = "\n" not in first_key + before_text + next_key + before_number
    patterns = re.compile(after_name), re.compile(after_value)
    yield _syntax(opening, TaggedCalls(*patterns, marks_types, python_words, one_line))


def _parse_response(tokenizer: Any, text: str, tools: Tools) -> tuple[str, list[Call]]:
    """Reads calls with transformers' response parsing. One malformed call makes the whole action text."""
    reasoning, closed, reply = text.rpartition(THOUGHT)
    if THINK not in reply:
        with suppress(*UNREADABLE):
            message = tokenizer.parse_response(reply, prefix="", tools=tools)
            calls = [json_call(json.dumps(call.get("function", call))) for call in message["tool_calls"]]
            return reasoning + closed + (message.get("content") or ""), calls
    return text, []


def _syntax(opening: str, read: Reader) -> Syntax:
    return (after_tag if TAG.search(opening) else whole_action)(_tight(opening), read)


def _markup(text: str, *parts: str) -> tuple[str, ...]:
    """Returns what a text has before, between and after the parts, or nothing if it lacks one."""
    found = re.fullmatch(f"(.*){'(.*?)'.join(parts)}(.*)", text, re.DOTALL)
    return found.groups() if found else ()


def _tight(markup: str) -> str:
    """Returns a pattern for markup, which allows any white space inside it where it has some, and between its tags."""
    return r"\s*".join(map(re.escape, re.split(r"\s+|(?<=>)(?=<)", markup.strip())))


def _loose(markup: str) -> str:
    """Returns a pattern for markup, which also allows white space before it."""
    return rf"\s*{_tight(markup)}" if markup.strip() else ""


def _before_value(markup: str) -> str:
    """Returns a pattern for the markup before a value. White space beyond the template's own is part of the value."""
    return f"{_tight(markup)}(?:{re.escape(markup[len(markup.rstrip()) :])})?"


def _after_value(markup: str) -> str:
    return f"(?:{re.escape(markup.removesuffix(markup.lstrip()))})?{_tight(markup)}"
