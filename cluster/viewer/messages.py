"""Converts a chat message or a cause to what the page shows and to the text that a search reads."""

import json
import re
from itertools import dropwhile
from typing import Any

from counterturn.envs.core.images import names_in
from counterturn.envs.core.protocol import Message


def as_text(value: object) -> str:
    """Returns a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shown(message: Message) -> dict[str, Any]:
    """Returns a message's role, text, tool calls and image names, as the page shows them."""
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    return {
        "role": as_text(message.get("role", "")),
        "text": as_text(message.get("content") or ""),
        "calls": [f"{function.get('name', '')}({as_text(function.get('arguments', ''))})" for function in functions],
        "images": names_in([message]),
    }


def words(message: Message) -> str:
    """Returns a message's text and tool calls as one string."""
    view = shown(message)
    return "\n".join(filter(None, [view["text"], *view["calls"]]))


def headline(cause: str) -> str:
    """Returns what went wrong: for a traceback the exception that follows its last frame, and otherwise all of it."""
    lines = [re.sub(r"^ +\| ", "", line) for line in cause.splitlines()]  # Without the margin of an exception group.
    frames = [number for number, line in enumerate(lines) if re.match(r' +File ".*", line \d+', line)]
    if not frames:
        return cause
    rest = dropwhile(lambda line: line.startswith(" "), lines[frames[-1] :])
    return "\n".join(line for line in rest if not re.match(r" +\+-", line)).strip() or lines[-1].strip()
