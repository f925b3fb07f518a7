"""Gives a message another role where the chat template would skip, repeat, move or refuse it."""

import itertools
from collections.abc import Iterator

from counterturn.envs.core.protocol import Message
from counterturn.learner.control_tokens import BREAK

CHANGES = ("developer", "other", "tool", "join", "system", "alternate")
"""The changes that can be made, from the mildest on.

`developer` turns developer messages into system messages. Three changes turn messages into the user's: `other` does so
for late system messages and unknown roles, `tool` for tool results, and `system` for the system prompt. `join` merges
neighbouring messages of the user. `alternate` puts an empty message of the user before each message of the assistant
that answers none.
"""


def choices(messages: list[Message]) -> Iterator[tuple[str, ...]]:
    """Yields the sets of changes that could help these messages, the mildest first, beginning with none."""
    roles = {message["role"] for message in messages}
    unneeded = {"developer", "tool"} - roles | (set() if roles & {"system", "developer"} else {"system"})
    if not any(_answers_nothing(message, messages[index - 1 : index]) for index, message in enumerate(messages)):
        unneeded.add("alternate")
    useful = [change for change in reversed(CHANGES) if change not in unneeded]
    for chosen in itertools.product((False, True), repeat=len(useful)):
        yield tuple(itertools.compress(useful, chosen))


def with_roles(messages: list[Message], changes: tuple[str, ...]) -> list[Message]:
    """Returns the messages with the changes made. All their text and images are kept, in order."""
    result: list[Message] = []
    for message in messages:
        role = "system" if message["role"] == "developer" and "developer" in changes else message["role"]
        kind = role if role in ("user", "assistant", "tool") or (role == "system" and not result) else "other"
        if kind in changes:
            message = {"role": "user"} | {key: message[key] for key in ("content", "images") if key in message}
        else:
            message = message | {"role": role}
        if "alternate" in changes and _answers_nothing(message, result):
            result.append({"role": "user", "content": BREAK})  # Some templates refuse an empty content.
        if "join" in changes and result and result[-1]["role"] == message["role"] == "user":
            result[-1] = _joined(result[-1], message)
        else:
            result.append(message)
    return result


def _answers_nothing(message: Message, before: list[Message]) -> bool:
    return message["role"] == "assistant" and (not before or before[-1]["role"] in ("assistant", "system"))


def _joined(first: Message, second: Message) -> Message:
    images = [*(first.get("images") or []), *(second.get("images") or [])]
    return first | {"content": f"{first['content']}\n\n{second['content']}"} | ({"images": images} if images else {})
