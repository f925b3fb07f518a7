"""Reads the tool calls in an action, in the syntax that the model's chat template writes them in."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.calls import CLOSE, OPEN, UNREADABLE, json_call
from counterturn.learner.chat.argument_types import read_argument
from counterturn.learner.control_tokens import THINK, THOUGHT

Tools = list[dict[str, Any]]
Call = tuple[str, dict[str, Any]]
Syntax = Callable[[str, Tools], tuple[str, list[Call]]]
"""Splits an action's text into the rest and its calls. A malformed call, or one in the reasoning, stays text."""
Reader = Callable[[str, int, Tools], tuple[list[Call], int]]
"""Reads the calls that follow an opening tag, and says where they end. It raises one of `UNREADABLE` otherwise."""

EXAMPLE: Call = ("look_up", {"word": "cat"})
NULL_EXAMPLE: Call = ("look_up", {"word": None})
SPACE = re.compile(r"\s*")
FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>")
PARAMETER = re.compile(r"\s*<parameter=([^<>\n]*)>\n?")
FUNCTION_END = re.compile(rf"\s*</function>\s*{CLOSE}")
VALUE_END = re.compile(rf"\n?</parameter>(?={PARAMETER.pattern}|{FUNCTION_END.pattern})|{OPEN}{FUNCTION.pattern}")
"""A value may spell any tag. It ends where the call's syntax goes on, and is malformed if another call begins first."""
NAME_AND_ID = re.compile(r"\s*([^\s\[\]]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError
    return found


def _json_at(text: str, at: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, _match(SPACE, text, at).end())


def _json_calls(text: str, at: int, tools: Tools, close: str) -> tuple[list[Call], int]:
    """Reads a JSON object or a list of them. The JSON decides where it ends, so a string may spell the closing tag."""
    value, at = _json_at(text, at)
    calls = [json_call(item) for item in (value if isinstance(value, list) and value else [value])]
    return calls, _match(re.compile(rf"\s*{re.escape(close)}"), text, at).end()


def _named_call(text: str, at: int, tools: Tools) -> tuple[list[Call], int]:
    """Reads a call that is written as its name, `[ARGS]` and JSON."""
    name = _match(NAME_AND_ID, text, at)
    arguments, at = _json_at(text, name.end())
    return [json_call({"name": name[1], "arguments": arguments})], at


def _xml_call(text: str, at: int, tools: Tools, python_words: bool) -> tuple[list[Call], int]:
    """Reads a call whose values are bare text, with the types that the tool's schema gives them."""
    function = _match(FUNCTION, text, at)
    functions = {definition.get("name"): definition for definition in (tool.get("function", tool) for tool in tools)}
    parameters = functions.get(function[1], {}).get("parameters")
    at = function.end()
    arguments = {}
    while key := PARAMETER.match(text, at):
        if not (end := VALUE_END.search(text, key.end())) or end[0].startswith(OPEN):
            raise ValueError
        arguments[key[1]] = read_argument(text[key.end() : end.start()], key[1], parameters, python_words)
        at = end.end()
    return [(function[1], arguments)], _match(FUNCTION_END, text, at).end()


def _tagged(opening: str, read: Reader) -> Syntax:
    """Makes the syntax in which each call follows a tag. Tags inside a call's arguments have no effect."""
    tags = re.compile("|".join(map(re.escape, (opening, THINK, THOUGHT))))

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


def _bare(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """Reads an action that is one JSON call with no tag around it, after any reasoning."""
    if '"parameters"' in text or '"arguments"' in text:  # Any other JSON with a name is an answer.
        for start in (0, len("".join(text.partition(THOUGHT)[:2]))):
            with suppress(*UNREADABLE):
                return text[:start], [json_call(text[start:].strip().removeprefix("<|python_tag|>"))]
    return text, []


SYNTAXES = (
    _tagged(OPEN, partial(_json_calls, close=CLOSE)),
    _tagged(OPEN, partial(_xml_call, python_words=True)),
    _bare,
    _tagged("[TOOL_CALLS]", _named_call),
)
"""The known syntaxes, which are those of Qwen2.5 and Qwen3, of Qwen3.5, of Llama 3, and of Mistral's newer models."""


def syntax_of(example: str, null_example: str) -> Syntax | None:
    """Finds the syntax that reads `EXAMPLE` back, from how a template wrote it and `NULL_EXAMPLE`."""
    known = list(SYNTAXES)
    if "null" in null_example:
        known[1] = _tagged(OPEN, partial(_xml_call, python_words=False))
    if (found := re.fullmatch(r"\s*(\S+?)\s*(?:\{.*\}|\[\s*\{.*\}\s*\])\s*(\S*)\s*", example, re.DOTALL)) is not None:
        known.append(_tagged(found[1], partial(_json_calls, close=found[2])))  # JSON between tags of its own.
    return next((syntax for syntax in known if syntax(example, [])[1] == [EXAMPLE]), None)


def calling(content: str, calls: list[Call], turn: int) -> Message:
    """Builds an assistant message with calls in OpenAI's shape, where arguments are JSON text."""
    functions = ({"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls)
    entries = [
        {"id": f"call_{turn}_{i}", "type": "function", "function": function} for i, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": content, "tool_calls": entries}


def for_template(message: Message) -> Message:
    """Parses the arguments of a message's calls, since a chat template would quote JSON text a second time."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        with suppress(*UNREADABLE):
            arguments = json.loads(call["function"]["arguments"])
            json.dumps(arguments, ensure_ascii=False).encode()  # Half a surrogate pair cannot be tokenised.
            call = call | {"function": call["function"] | {"arguments": arguments}}
        calls.append(call)
    return message | {"tool_calls": calls}
