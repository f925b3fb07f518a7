"""Reads the policy's message as speech and tool calls, and holds back the calls that are malformed."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MALFORMED = "Error: This tool call could not be read. It needs a name, and its arguments as a JSON object."
UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)
DEPTH = 16


@dataclass(frozen=True)
class Call:
    """Holds one tool call of the policy."""

    id: str
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    refusal: str = ""
    """The answer to a call that is not made. Such a call has no name."""


@dataclass(frozen=True)
class Action:
    """Holds the policy's message, divided into speech and tool calls."""

    text: str
    """The message's text, without the reasoning and the calls."""
    calls: list[Call]


def read_action(message: Message, turn: int) -> Action:
    """Divides a message into speech and calls. `turn` goes into the ids of the calls that are read from the text.

    The calls are those of `tool_calls`, then any in the text as `<tool_call>{"name": …, "arguments": …}</tool_call>`.
    """
    calls = [_call(call.get("id", ""), call.get("function")) for call in message.get("tool_calls") or []]
    text, opened = tagged(spoken(message.get("content")))
    for body, closed, after in opened:
        calls.append(_call(f"call_{turn}_{len(calls)}", body if closed else None))
        text += after
    return Action(text.strip().encode(errors="replace").decode(), calls)


def tagged(text: str) -> tuple[str, list[tuple[str, str, str]]]:
    """Returns the text before the first call, and each call's body, its closing tag if any, and what follows it."""
    first, *opened = text.split(OPEN)
    return first, [piece.partition(CLOSE) for piece in opened]


def json_call(function: Any) -> tuple[str, dict[str, Any]]:
    """Returns a call's name and arguments, or raises one of `UNREADABLE`.

    `function` and its `arguments` may each be JSON text or data.
    """
    function = _data(function)
    name, arguments = function["name"], _data(function.get("arguments", function.get("parameters", {})))
    if not (isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
        raise TypeError
    if not _is_plain([arguments], DEPTH):
        raise ValueError
    return name, arguments


def _call(identity: str, function: Any) -> Call:
    try:
        return Call(identity, *json_call(function))
    except UNREADABLE:
        return Call(identity, refusal=MALFORMED)


def _data(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _is_plain(value: Any, depth: int) -> bool:
    """Returns whether a value can be copied and compared, and an answer that quotes it can be stored."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    if isinstance(value, str):
        return not any("\ud800" <= character <= "\udfff" for character in value)
    return not isinstance(value, float) or math.isfinite(value)
