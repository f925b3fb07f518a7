"""Converts a chat message to what the page shows and to the text that a search reads."""

import json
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
