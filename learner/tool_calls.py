"""Reads the tool calls in an action, in the syntax that the model's chat template writes them in."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from counterturn.envs.calls import OPEN, UNREADABLE, json_call, tagged
from counterturn.envs.protocol import Message

Tools = list[dict[str, Any]]
Call = tuple[str, dict[str, Any]]
Syntax = Callable[[str, Tools], tuple[str, list[Call]]]
"""From an action's text to the rest of it, and its calls. What is not a well-formed call stays in the text."""

EXAMPLE: Call = ("look_up", {"word": "cat"})


def _may_be_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return True
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return any(map(_may_be_text, choices))
    if "enum" in schema:
        return any(isinstance(value, str) for value in schema["enum"])
    return "$ref" not in schema and "string" in schema.get("type", "string")


def _xml_call(text: str, tools: Tools) -> Call:
    """Values are bare text, so the tool's schema says which of them are strings."""
    found = re.fullmatch(r"<function=([^<>\s]+)>(.*)</function>", text.strip(), re.DOTALL)
    if not found:
        raise ValueError
    name, (*parameters, rest) = found[1], found[2].split("</parameter>")
    if rest.strip():
        raise ValueError
    functions = {own.get("name"): own for own in (tool.get("function", tool) for tool in tools)}
    schemas = (functions.get(name, {}).get("parameters") or {}).get("properties") or {}
    arguments: dict[str, Any] = {}
    for parameter in parameters:
        if not (found := re.fullmatch(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?", parameter, re.DOTALL)):
            raise ValueError
        key, arguments[found[1]] = found[1], found[2]
        if not _may_be_text(schemas.get(key)):
            with suppress(*UNREADABLE):  # Templates write Python's names for these three.
                arguments[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(found[2], found[2]))
    return name, arguments


def _tagged(read: Callable[[str, Tools], Call]) -> Syntax:
    def syntax(text: str, tools: Tools) -> tuple[str, list[Call]]:
        (rest, opened), calls = tagged(text), []
        for body, closed, after in opened:
            try:
                calls.append(read(body if closed else "", tools))
                rest += after
            except UNREADABLE:
                rest += f"{OPEN}{body}{closed}{after}"
        return rest, calls

    return syntax


def _bare(text: str, tools: Tools) -> tuple[str, list[Call]]:
    with suppress(*UNREADABLE):
        if '"parameters"' in text or '"arguments"' in text:  # Any other JSON with a name is an answer.
            return "", [json_call(text.strip().removeprefix("<|python_tag|>"))]
    return text, []


SYNTAXES = (_tagged(lambda body, _: json_call(body)), _tagged(_xml_call), _bare)
"""Those of Qwen2.5 and Qwen3, of Qwen3.5, and of Llama 3."""


def syntax_of(example: str) -> Syntax | None:
    """The one that reads `EXAMPLE` back from the way a template wrote it."""
    return next((syntax for syntax in SYNTAXES if syntax(example, [])[1] == [EXAMPLE]), None)


def calling(content: str, calls: list[Call], turn: int) -> Message:
    """In OpenAI's shape, where arguments are JSON text."""
    functions = ({"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls)
    entries = [{"id": f"call_{turn}_{i}", "type": "function", "function": own} for i, own in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": entries}


def for_template(message: Message) -> Message:
    """Chat templates take arguments as a dict, and would quote JSON text a second time."""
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
