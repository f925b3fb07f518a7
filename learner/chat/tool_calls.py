"""Builds messages with tool calls, and converts them to the forms that chat templates ask for."""

import json
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.calls import CLOSE, OPEN, UNREADABLE

Tools = list[dict[str, Any]]
Call = tuple[str, dict[str, Any]]
Syntax = Callable[[str, Tools], tuple[str, list[Call]]]
"""Splits an action's text into the rest and its calls. A malformed call, or one in the reasoning, stays text."""

EXAMPLE: Call = ("look_up", {"word": "cat"})


def calling(content: str, calls: list[Call], turn: int) -> Message:
    """Builds an assistant message with calls in OpenAI's shape, where arguments are JSON text."""
    functions = ({"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls)
    entries = [
        {"id": f"call_{turn}_{i}", "type": "function", "function": function} for i, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": content, "tool_calls": entries}


def for_template(message: Message) -> Message:
    """Parses the arguments of a message's calls, since most chat templates would quote JSON text a second time."""
    if not message.get("tool_calls"):  # Templates take the key alone for a call.
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = []
    for call in message["tool_calls"]:
        with suppress(*UNREADABLE):
            arguments = json.loads(call["function"]["arguments"])
            json.dumps(arguments, ensure_ascii=False).encode()  # Half a surrogate pair cannot be tokenised.
            call = call | {"function": call["function"] | {"arguments": arguments}}
        calls.append(call)
    return message | {"tool_calls": calls}


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    """Writes each call's arguments as JSON text, which DeepSeek-V3's templates paste into theirs."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := call["function"].get("arguments", {}), str):
            return call
        return call | {"function": call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}

    return [_with_each_call(message, as_text) for message in messages]


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Adds the calls to their message's content, where SmolLM3's template expects them as JSON in `<tool_call>`."""

    def as_text(message: Message) -> Message:
        functions = ({key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"])
        texts = [f"{OPEN}\n{json.dumps(function, ensure_ascii=False)}\n{CLOSE}" for function in functions]
        return message | {"content": "\n".join(filter(None, [message["content"], *texts]))}

    return [as_text(message) if message.get("tool_calls") else message for message in messages]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Gives calls and their results ids of nine letters and digits, as Mistral's models know them."""

    def short(identity: Any) -> str:
        fits = isinstance(identity, str) and len(identity) == 9 and identity.isalnum()
        return str(identity) if fits else blake2b(ascii(identity).encode()).hexdigest()[:9]

    return [
        message | {"tool_call_id": short(message.get("tool_call_id"))}
        if message["role"] == "tool"
        else _with_each_call(message, lambda call: call | {"id": short(call.get("id"))})
        for message in messages
    ]


def with_named_results(messages: list[Message]) -> list[Message]:
    """Gives each tool result the name of the function that it answers, without which FunctionGemma's refuses it."""
    names: dict[Any, str] = {}
    named = []
    for message in messages:
        names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls") or ()}
        name = names.get(message.get("tool_call_id"), "unknown")
        named.append({"name": name} | message if message["role"] == "tool" else message)
    return named


def _with_each_call(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    return message | {"tool_calls": list(map(change, calls))} if (calls := message.get("tool_calls")) else message
