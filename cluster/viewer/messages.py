"""A chat message as the page shows it and as a search reads it."""

import json
from typing import Any

from counterturn.envs.core.images import names_in
from counterturn.envs.core.protocol import Message


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shown(message: Message) -> dict[str, Any]:
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    return {
        "role": as_text(message.get("role", "")),
        "text": as_text(message.get("content") or ""),
        "calls": [f"{own.get('name', '')}({as_text(own.get('arguments', ''))})" for own in functions],
        "images": names_in([message]),
    }


def words(message: Message) -> str:
    """Its text and its tool calls."""
    own = shown(message)
    return "\n".join(filter(None, [own["text"], *own["calls"]]))
