"""Reads the policy's action, written as `[verb] text` or as a call of UserRL's tool."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken

TOOL = "interact_with_env"
TAG = r"\[(action|answer|search|finish)\]"
ANYWHERE = re.compile(TAG, re.IGNORECASE)
LEADING = re.compile(rf"^[ \t]*{TAG}", re.IGNORECASE | re.MULTILINE)
ONE_CALL = "Only the first call of a turn is played."


class Move(NamedTuple):
    """Holds one parsed action: its verb, such as `search` or `answer`, and its text."""

    verb: str
    text: str


def tool_schema(verbs: Sequence[str]) -> dict[str, Any]:
    """Returns the schema of UserRL's one tool, whose choices are `verbs` and `finish`."""
    properties = {
        "choice": {"type": "string", "enum": [*verbs, "finish"], "description": "The kind of move."},
        "content": {"type": "string", "description": "The text of the move."},
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": TOOL, "description": "Makes one move.", "parameters": parameters}}


def read_move(action: Message) -> Move | None:
    """Returns the action's first move, or None.

    A tag that begins a line takes precedence over one within a sentence.
    """
    if action.get("tool_calls"):
        return _called(action["tool_calls"][0]["function"])
    text = spoken(action.get("content"))
    if not (tag := LEADING.search(text) or ANYWHERE.search(text)):
        return None
    following = LEADING.search(text, tag.end())
    return Move(tag[1].lower(), encodable(text[tag.end() : following.start() if following else None]).strip())


def answered(action: Message, feedback: str) -> list[Message]:
    """Returns the feedback as an observation: a result for each tool call, or else a user message."""
    results = [
        {"role": "tool", "tool_call_id": call.get("id", ""), "content": ONE_CALL if index else encodable(feedback)}
        for index, call in enumerate(action.get("tool_calls") or ())
    ]
    return results or [{"role": "user", "content": encodable(feedback)}]


def encodable(text: str) -> str:
    """Replaces lone surrogates, which JSON can spell but which could be neither sent nor stored."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _called(function: dict[str, Any]) -> Move | None:
    try:
        arguments = json.loads(function["arguments"])
        verb = arguments["choice"]
        content = arguments.get("content")
        text = content if isinstance(content, str) else "" if content is None else json.dumps(content)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if function["name"] != TOOL or not isinstance(verb, str):
        return None
    return Move(verb, encodable(text).strip().removeprefix(f"[{verb}]").strip())
