"""Reads what an agent asks of the policy."""

import functools
import json
import sys
from dataclasses import dataclass
from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
REFUSED = ("logprobs", "top_logprobs", "functions", "function_call", "audio", "web_search_options")
"""These are refused, since ignoring one would give another kind of answer than the agent expects."""
SAMPLING = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "seed", "reasoning_effort")
PENALTIES = ("frequency_penalty", "presence_penalty", "logit_bias")


@dataclass(frozen=True)
class Request:
    """Holds the parts of a chat completion request that the policy serves."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    stops: list[str]


@functools.cache
def tell_once(notice: str) -> None:
    """Prints a warning, once in each process."""
    print(f"Warning: {notice}", file=sys.stderr)


def read_request(body: Body) -> Request:
    """Parses a chat completion request. Raises `InputError` for one that cannot be served."""
    try:
        # The policy can write half a surrogate pair in a call's arguments, and a tool can give it back.
        body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
        require(body.get("n") in (None, 1), "The policy gives one reply to a call, so n must be 1.")
        for key in REFUSED:
            require(not body.get(key), f"The policy is served without {key}.")
        messages = list(map(_message, body["messages"]))
        tools = body.get("tools") or []
        stops = body.get("stop") or []
        require(messages, "messages is empty.")
        require(all(tool["type"] == "function" and tool["function"] for tool in tools), "A tool must be a function.")
        stops = [stops] if isinstance(stops, str) else stops
        require(all(isinstance(stop, str) and stop for stop in stops), "stop must be a text or a list of texts.")
        _tell_ignored(body)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"The request is not in the form of OpenAI's chat completions: {error!r}.") from None
    return Request(messages, [] if body.get("tool_choice") == "none" else tools, stops)


def _tell_ignored(body: Body) -> None:
    for key in (*SAMPLING, *PENALTIES):
        if body.get(key) is not None:
            tell_once(f"The agent's {key} is ignored: the recipe says how the policy samples.")
    demands = {
        "tool_choice": body.get("tool_choice") not in (None, "auto", "none"),
        "parallel_tool_calls": body.get("parallel_tool_calls") is False,
        "response_format": (body.get("response_format") or {}).get("type", "text") != "text",
    }
    for key in filter(demands.get, demands):
        tell_once(f"The agent's {key} is neither enforced nor shown to the policy. Ask for it in the prompt.")


def _message(given: Body) -> Message:
    """Returns a message with text content, without the empty fields that clients add to a reply."""
    require(given["role"] in ROLES, f"A message has the role {given['role']!r}. Choose from: {', '.join(ROLES)}.")
    content = "" if given.get("content") is None else given["content"]
    if isinstance(content, list):
        require(all(part["type"] == "text" for part in content), "An agent's messages may hold text alone.")
        content = "".join(part["text"] for part in content)
    require(isinstance(content, str), f"A message's content must be text or a list of parts, not {content!r:.60}.")
    message = {"role": ROLES[given["role"]], "content": content}
    message |= {key: given[key] for key in ("name", "tool_call_id") if given.get(key)}
    if calls := given.get("tool_calls"):
        functions = ({key: call["function"][key] for key in ("name", "arguments")} for call in calls)
        message["tool_calls"] = [
            {"id": call.get("id"), "type": "function", "function": function}
            for call, function in zip(calls, functions, strict=True)
        ]
    return message
