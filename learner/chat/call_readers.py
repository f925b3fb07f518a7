"""Reads tool calls out of an action's text, given the markup that the model's chat template puts around their parts."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from counterturn.envs.toolkit.calls import UNREADABLE, json_call
from counterturn.learner.chat.argument_types import read_argument
from counterturn.learner.chat.literals import Literal, expect, json_at
from counterturn.learner.chat.tool_calls import Call, Syntax, Tools
from counterturn.learner.control_tokens import THINK, THOUGHT

Reader = Callable[[str, int, Tools], tuple[list[Call], int]]
"""Reads the calls that follow an opening tag, and says where they end. It raises one of `UNREADABLE` otherwise."""

NAME = r"[^\s<>\[\](){}\"]+"
KEYS = {"tool_name": "name", "args": "arguments"}
"""Other names that templates give to the fields of a call in JSON."""


def after_tag(opening: str, read: Reader) -> Syntax:
    """Makes the syntax in which calls follow the pattern `opening`. Tags inside a call's arguments have no effect."""
    tags = re.compile(f"{THINK}|{THOUGHT}|{opening}")

    def syntax(text: str, tools: Tools) -> tuple[str, list[Call]]:
        spans: list[tuple[int, int, list[Call]]] = []
        at = 0
        reasoning = False
        while tag := tags.search(text, at):
            at = tag.end()
            if tag[0] == THOUGHT:
                spans, reasoning = [], False
            elif tag[0] == THINK:
                reasoning = True
            elif not reasoning:
                with suppress(*UNREADABLE):
                    calls, at = read(text, at, tools)
                    spans.append((tag.start(), at, calls))
        starts, ends = [span[0] for span in spans], [span[1] for span in spans]
        rest = "".join(text[end:start] for end, start in zip([0, *ends], [*starts, None], strict=True))
        return rest, [call for span in spans for call in span[2]]

    return syntax


def whole_action(opening: str, read: Reader) -> Syntax:
    """Makes the syntax in which no tag marks calls, so that they must be all that follows the reasoning."""
    start = re.compile(rf"\s*(?:<\|python_tag\|>)?\s*{opening}")

    def syntax(text: str, tools: Tools) -> tuple[str, list[Call]]:
        for at in (0, len("".join(text.partition(THOUGHT)[:2]))):
            with suppress(*UNREADABLE):
                calls, end = read(text, expect(start, text, at).end(), tools)
                if not text[end:].strip():
                    return text[:at], calls
        return text, []

    return syntax


@dataclass(frozen=True)
class JsonCalls:
    """Reads a JSON object with a name and arguments, or a list of them, which `end` follows."""

    end: re.Pattern[str]
    tagged: bool = True
    """Without a tag, an object that has a name and no arguments is an answer."""

    def __call__(self, text: str, at: int, tools: Tools) -> tuple[list[Call], int]:
        value, at = json_at(text, at)
        items = value if isinstance(value, list) and value else [value]
        return list(map(self._call, items)), expect(self.end, text, at).end()

    def _call(self, item: Any) -> Call:
        if not (isinstance(item, dict) and (self.tagged or item.keys() & {"arguments", "parameters"})):
            raise TypeError
        return json_call({KEYS[key]: item[key] for key in KEYS if key in item} | item)


@dataclass(frozen=True)
class NamedCalls:
    """Reads calls that are a name and then the arguments as one literal, such as `look_up[ARGS]{"word": "cat"}`."""

    name: re.Pattern[str]
    """It captures the name, and matches the markup between that and the arguments."""
    arguments: Literal
    after: re.Pattern[str]
    """It matches the end of the calls, or in its group `more` the markup before another's name."""

    def __call__(self, text: str, at: int, tools: Tools) -> tuple[list[Call], int]:
        calls = []
        while True:
            name = expect(self.name, text, at)
            arguments, at = self.arguments(text, name.end())
            calls.append(json_call({"name": name[1], "arguments": arguments}))
            after = expect(self.after, text, at)
            at = after.end()
            if after["more"] is None:
                return calls, at


@dataclass(frozen=True)
class TaggedCalls:
    """Reads calls in which each argument has tags of its own, and each value is bare text.

    Both patterns match whatever can come next: the end of the calls, another call in the group `more`, or an argument
    whose name is the group `key`. A value may therefore spell any tag, and ends where the call's syntax goes on.
    """

    after_name: re.Pattern[str]
    after_value: re.Pattern[str]
    """Its group `unclosed` matches the start of another call, which makes this one malformed."""
    marks_types: bool
    """Whether the markup says which values are JSON, in the group `json`. Otherwise the tool's schema gives types."""
    python_words: bool
    """Whether the template writes `None` and `True` for `null` and `true`."""
    one_line: bool
    """Whether the template writes a call with no line break in its markup."""

    def __call__(self, text: str, at: int, tools: Tools) -> tuple[list[Call], int]:
        functions = (tool.get("function", tool) for tool in tools)
        schemas = {function.get("name"): function.get("parameters") for function in functions}
        calls = []
        while True:
            name = expect(re.compile(rf"\s*({NAME})"), text, at)
            markup = expect(self.after_name, text, name.end())
            arguments = {}
            while markup["key"] is not None:
                if not (after := self.after_value.search(text, markup.end())) or after["unclosed"]:
                    raise ValueError
                arguments[markup["key"]] = self._value(text[markup.end() : after.start()], markup, schemas.get(name[1]))
                markup = after
            calls.append(json_call({"name": name[1], "arguments": arguments}))
            at = markup.end()
            if markup["more"] is None:
                return calls, at

    def _value(self, text: str, markup: re.Match[str], parameters: Any) -> Any:
        if self.one_line and "\n" in markup[0]:  # The model put each tag on a line of its own, and so the value too.
            text = text.removeprefix("\n").removesuffix("\n")
        if not self.marks_types:
            return read_argument(text, markup["key"], parameters, self.python_words)
        if markup["json"] is None:
            return text
        value, end = json_at(text, 0)
        if text[end:].strip():
            raise ValueError
        return value
