"""Defines `Request`, which is what an agent asks of the policy in any API, and the parts that it is built from."""

import functools
import json
import secrets
import sys
from dataclasses import dataclass, field
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Constraint, Message

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
NO_PARAMETERS = {"type": "object", "properties": {}}
ANY_OBJECT = {"type": "object"}
ANY_FORM = "Your answer need no longer be JSON."


@dataclass(frozen=True)
class Format:
    """Holds the form that an agent demands of an answer."""

    schema: dict[str, Any]
    description: str = ""

    def __post_init__(self) -> None:
        require(isinstance(self.schema, dict), f"The output's schema must be a JSON object, not {self.schema!r:.60}.")

    def instruction(self) -> str:
        """Returns the text that tells the policy of the form."""
        schema = json.dumps(self.schema, ensure_ascii=False)
        return f"{self.description}\nGive your answer as JSON alone, valid under this JSON Schema:\n{schema}".lstrip()


@dataclass(frozen=True)
class ToolChoice:
    """Holds the tools that the policy is shown, and what the agent demands of its calls."""

    tools: list[dict[str, Any]]
    required: bool = False
    name: str = ""
    """The one tool that must be called, if any."""
    parallel: bool = True

    def __post_init__(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        require(names or not (self.required or self.name), "tool_choice demands a call, and there are no tools.")
        if self.name and self.name not in names:
            raise InputError(f"tool_choice names {self.name!r:.80}, which is no tool. {suggest(self.name, names)}")


@dataclass(frozen=True)
class Request:
    """Holds what an agent asks of the policy. The same conversation gives an equal one in every API."""

    conversation: list[Message]
    """The agent's own messages."""
    choice: ToolChoice
    format: Format | None
    stops: list[str]
    body: Body = field(compare=False, repr=False)
    """The request as it was sent, which says how the API is to reply."""
    id_prefix: str = field(compare=False)
    """How the API's ids of replies begin."""
    name: str = field(compare=False, default_factory=lambda: secrets.token_hex(8))
    """Makes the ids in the response unique."""

    def __post_init__(self) -> None:
        require(self.conversation, "The request has no messages.")
        texts = isinstance(self.stops, list) and all(isinstance(stop, str) and stop for stop in self.stops)
        require(texts, "Stop sequences must be a list of texts, none of them empty.")

    @property
    def reply_id(self) -> str:
        """The id that the agent will see on the reply."""
        return self.id_prefix + self.name

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The tools' schemas, in the form of Chat Completions."""
        return self.choice.tools

    @property
    def messages(self) -> list[Message]:
        """What the policy sees if the request is rendered afresh. The system prompt then ends with the format."""
        if not self.format:
            return self.conversation
        if self.conversation[0]["role"] != "system":
            return [{"role": "system", "content": self.format.instruction()}, *self.conversation]
        return [_followed_by(self.conversation[0], self.format.instruction()), *self.conversation[1:]]

    def appended(self, start: int, earlier: Format | None) -> list[Message]:
        """Returns the messages from `start` on, for a policy that has seen the others and the `earlier` format.

        A change of format is told at the end, since a new system prompt would discard the tokens so far.
        """
        new = self.conversation[start:]
        if self.format == earlier:
            return new
        told = self.format.instruction() if self.format else ANY_FORM
        if new and new[-1]["role"] == "user":
            return [*new[:-1], _followed_by(new[-1], told)]
        return [*new, {"role": "user", "content": told}]

    @property
    def constraint(self) -> Constraint | None:
        """What sampling must enforce, if anything."""
        choice = self.choice
        constraint = Constraint(
            schema=self.format.schema if self.format else None,
            must_call=choice.required,
            tool=choice.name,
            single_call=bool(choice.tools) and not choice.parallel,
        )
        return None if constraint == Constraint() else constraint


def _followed_by(message: Message, text: str) -> Message:
    return message | {"content": f"{message['content']}\n\n{text}" if message["content"] else text}


@functools.cache
def tell_once(notice: str) -> None:
    """Prints a warning, once in each process."""
    print(f"Warning: {notice}", file=sys.stderr)


def role_of(message: Body) -> str:
    """Returns the role under which the policy sees a message."""
    role = message["role"]
    require(role in ROLES, f"A message has the role {role!r:.60}. Choose from: {', '.join(ROLES)}.")
    return ROLES[role]


def text_of(content: Any, kinds: tuple[str, ...] = ("text",)) -> str:
    """Returns a message's content as text. It may be text, None, or a list of parts of the given kinds."""
    if isinstance(content, list):
        for part in content:
            require(part["type"] in kinds, f"An agent's messages may hold text alone, and no {part['type']!r:.60}.")
        return "".join(part["text"] for part in content)
    text = "" if content is None else content
    require(isinstance(text, str), f"A request has {content!r:.60} where it must have text.")
    return text


def assistant_message(reasoning: str, text: str, calls: list[Body]) -> Message:
    """Returns an earlier reply in the form of an action, whose content begins with its reasoning."""
    content = f"<think>\n{reasoning.strip()}\n</think>\n\n{text}" if reasoning.strip() else text
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def tool_call(identity: str | None, name: str, arguments: Any) -> Body:
    """Returns an earlier call in the form of an action's, whose arguments are JSON text."""
    require(isinstance(name, str), f"A tool call's name must be text, not {name!r:.60}.")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": text}}


def tool_result(identity: str, text: str) -> Message:
    """Returns the message that answers the call with this id."""
    return {"role": "tool", "content": text, "tool_call_id": text_of(identity)}


def function_tool(given: Body, schema_key: str = "parameters") -> Body:
    """Returns a tool as chat templates take it. Its keys have one order, since templates write them as they come."""
    name = given["name"]
    parameters = given.get(schema_key) or NO_PARAMETERS
    require(isinstance(name, str) and name, f"A tool's name must be text, not {name!r:.60}.")
    require(isinstance(parameters, dict), f"The {schema_key} of the tool {name} must be a JSON Schema object.")
    described = {} if given.get("description") is None else {"description": text_of(given["description"])}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}
