"""Joins an agent's calls into turns: what is new in a call, and whether it goes on from the call before."""

import json
from contextlib import suppress
from typing import Any

from counterturn.envs.agent.requests import Request
from counterturn.envs.core.protocol import Message, Rewriting, Step
from counterturn.envs.core.speech import spoken


def next_step(last: Request, action: Message, request: Request, *, concurrent: bool) -> Step:
    """What follows `action`, the reply to `last`. A `concurrent` call was made before the agent had that reply."""
    before, now = [*map(_meaning, last.messages), _meaning(action)], list(map(_meaning, request.messages))
    if request.tools == last.tools and now[: len(before)] == before:
        return Step(request.messages[len(before) :])
    new = len(now) if concurrent else _first_new(before, now)
    return Rewriting(request.messages[new:], history=request.messages[:new], tools=request.tools)


def _first_new(before: list[tuple[Any, ...]], now: list[tuple[Any, ...]]) -> int:
    """All that follows the latest reply answers it, even where the same was said earlier."""
    new = max((index + 1 for index, own in enumerate(now) if own[0] == "assistant"), default=0)
    if new and (now[new - 1] == before[-1] or now[new - 1] not in before):
        return new
    while new < len(now) and (now[new][0] == "system" or now[new] in before):
        new += 1
    return new


def _meaning(message: Message) -> tuple[Any, ...]:
    """The same for a reply and for its echo, whatever the client did to ids, outer spaces and JSON's layout."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [(own["name"], _parsed(own["arguments"])) for own in functions]
    return "assistant", spoken(message["content"]).strip(), calls


def _parsed(arguments: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments)
    return arguments
