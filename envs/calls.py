"""Reads the policy's message as speech and tool calls, and holds back the calls that are malformed."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from counterturn.envs.protocol import Message
from counterturn.envs.speech import spoken

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MALFORMED = "Error: This tool call could not be read. It needs a name, and its arguments as a JSON object."
DEPTH = 16


@dataclass(frozen=True)
class Call:
    id: str
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    refusal: str = ""
    """The answer to a call that is not made. Such a call has no name."""


@dataclass(frozen=True)
class Action:
    text: str
    """Without the reasoning and the calls."""
    calls: list[Call]


def read_action(message: Message, turn: int) -> Action:
    """Calls are those of `tool_calls`, then any in the text as `<tool_call>{"name": …, "arguments": …}</tool_call>`."""
    calls = [_call(own.get("id", ""), own.get("function")) for own in message.get("tool_calls") or []]
    text, *opened = spoken(message.get("content")).split(OPEN)
    for piece in opened:
        body, closed, after = piece.partition(CLOSE)
        calls.append(_call(f"call_{turn}_{len(calls)}", body if closed else None))
        text += after
    return Action(text.strip().encode(errors="replace").decode(), calls)


def _call(identity: str, function: Any) -> Call:
    """`function` and its `arguments` may each be JSON text or data."""
    try:
        function = _data(function)
        name, arguments = function["name"], _data(function.get("arguments", {}))
        if not (isinstance(name, str) and isinstance(arguments, dict) and _is_plain([name, arguments], DEPTH)):
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        return Call(identity, refusal=MALFORMED)
    return Call(identity, name, arguments)


def _data(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _is_plain(value: Any, depth: int) -> bool:
    """Whether it can be copied and compared, and an answer that quotes it can be stored."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return depth > 0 and all(_is_plain(own, depth - 1) for own in value)
    if isinstance(value, str):
        return not any("\ud800" <= character <= "\udfff" for character in value)
    return not isinstance(value, float) or math.isfinite(value)
