"""Joins an agent's calls into turns, by finding what is new in a call and whether it continues the one before."""

import json
from contextlib import suppress
from typing import Any

from counterturn.envs.agent.apis.request import Request
from counterturn.envs.core.protocol import Message, Rewriting, Step
from counterturn.envs.core.speech import spoken


def next_step(last: Request, action: Message, request: Request, *, concurrent: bool) -> Step:
    """Returns the step that leads from `action`, the reply to `last`, to the agent's next `request`.

    It is a `Rewriting` unless the request only appends messages. A `concurrent` request was made before the agent had
    that reply.
    """
    before = [*map(_meaning, last.conversation), _meaning(action)]
    now = list(map(_meaning, request.conversation))
    if request.tools == last.tools and now[: len(before)] == before:
        return Step(request.appended(len(before), last.format))
    observed = 0 if concurrent else len(now) - _first_new(before, now)
    messages = request.messages  # It may begin with a system prompt that the conversation lacks.
    new = len(messages) - observed
    return Rewriting(messages[new:], history=messages[:new], tools=request.tools)


def _first_new(before: list[tuple[Any, ...]], now: list[tuple[Any, ...]]) -> int:
    """Returns the index at which the observation begins in a rewritten history.

    All that follows the latest reply answers it, even where the same was said earlier.
    """
    new = max((index + 1 for index, meaning in enumerate(now) if meaning[0] == "assistant"), default=0)
    reworded = new == len(before) and now[: new - 1] == before[:-1]
    if new and (reworded or now[new - 1] == before[-1] or now[new - 1] not in before):
        return new
    while new < len(now) and (now[new][0] == "system" or now[new] in before):
        new += 1
    return new


def _meaning(message: Message) -> tuple[Any, ...]:
    """Returns a key that is equal for a reply and its echo, whatever the client did to ids, outer spaces and JSON."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [(function["name"], _parsed(function["arguments"])) for function in functions]
    return "assistant", spoken(message["content"]).strip(), calls


def _parsed(arguments: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments)
    return arguments
