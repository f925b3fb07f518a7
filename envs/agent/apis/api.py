"""Defines `Api`, through which the endpoint reads a call, and answers or refuses it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from aiohttp import web

from counterturn.envs.agent.apis.reply import Reply, reply_to
from counterturn.envs.agent.apis.request import Request, tell_once
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.completions import refuse

OVERFLOW = "context_length_exceeded"
"""OpenAI's code for a prompt that is too long. Every API's error for that carries it."""


class Api(ABC):
    """Translates between one API and the policy's messages. Its errors have OpenAI's shape unless it overrides that."""

    title: ClassVar[str]
    refused: ClassVar[tuple[str, ...]]
    """The keys that are refused, since ignoring one would give another kind of answer than the agent expects."""
    ignored: ClassVar[tuple[str, ...]]
    """The keys that the recipe overrules."""

    def read(self, body: Any) -> Request:
        """Parses the JSON of a request. Raises `InputError` for one that cannot be served."""
        require(isinstance(body, dict), "The body of a request must be a JSON object.")
        try:
            # The policy can write half a surrogate pair in a call's arguments, and a tool can give it back.
            body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
            for key in self.refused:
                require(not body.get(key), f"The policy is served without {key}.")
            request = self._read(body)
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise InputError(f"The request is not in the form of {self.title}: {error!r:.200}.") from None
        for key in self.ignored:
            if body.get(key) is not None:
                tell_once(f"The agent's {key} is ignored: the recipe says how the policy samples.")
        return request

    def respond(self, request: Request, action: Message) -> web.Response:
        """Returns the policy's action as the response to a request, streamed all at once if that asks for a stream."""
        return self._respond(request, reply_to(request, action))

    def refuse(self, message: str, status: int = 400) -> web.Response:
        """Returns an error in the API's own shape."""
        return refuse(message, status, "invalid_request_error" if status < 500 else "server_error")

    def overflow(self, message: str) -> web.Response:
        """Returns the API's error for a prompt that is too long."""
        return refuse(f"{message} ({OVERFLOW})", 400, code=OVERFLOW)

    @abstractmethod
    def _read(self, body: Body) -> Request:
        """Parses a request, and may raise whatever a missing key or a wrong type does."""

    @abstractmethod
    def _respond(self, request: Request, reply: Reply) -> web.Response:
        """Writes a reply in the API's form."""


def event_stream(events: Iterable[Body]) -> web.Response:
    """Returns server-sent events, each named by its `type`."""
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")
