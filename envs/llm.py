"""How an environment reaches its helper LLMs: a simulated user, an oracle, a judge."""

import asyncio
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from counterturn.envs.errors import HelperError, UnusableReply

Body = dict[str, Any]
"""A request or a response of OpenAI's chat completions."""
Parse = Callable[[str], Any]

READINGS = 3
"""How many replies may be unreadable before the episode fails."""
UNUSABLE = "unusable_reply"
"""The error code with which the gateway sends an `UnusableReply` over HTTP."""


@dataclass
class Line:
    """One episode's way to the gateway. This one goes over HTTP, as from another process."""

    url: str
    """It holds a secret by which the gateway knows the episode."""
    roles: list[str]

    def complete(self, role: str, request: Body) -> Body:
        post = urllib.request.Request(f"{self.url}/{role}/text/v1/chat/completions", json.dumps(request).encode())
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post) as response:
                return dict(json.load(response))
        except urllib.error.HTTPError as error:
            failure = json.load(error)["error"]
            raise (UnusableReply if failure.get("code") == UNUSABLE else HelperError)(failure["message"]) from None

    async def complete_async(self, role: str, request: Body) -> Body:
        return await asyncio.to_thread(self.complete, role, request)


@dataclass(frozen=True)
class HelperLLM:
    """A role's model, for the current episode. A call that fails fails the episode, even if its error is caught."""

    _line: Line
    role: str

    def ask(self, messages: list[dict[str, Any]], parse: Parse = str, **request: Any) -> Any:
        """The reply's text, or what `parse` makes of it. Where that raises `ValueError`, the model is asked again."""
        unread: list[str] = []
        while not (
            read := self._read(self._line.complete(self.role, {"messages": messages, **request}), parse, unread)
        ):
            pass
        return read[0]

    async def ask_async(self, messages: list[dict[str, Any]], parse: Parse = str, **request: Any) -> Any:
        """`ask`, for an environment whose methods are `async`."""
        unread: list[str] = []
        body = {"messages": messages, **request}
        while not (read := self._read(await self._line.complete_async(self.role, body), parse, unread)):
            pass
        return read[0]

    def base_url(self, *, json_replies: bool = False) -> str:
        """For a package that brings its own OpenAI client, with any key and any model's name.

        With `json_replies`, a reply that holds no JSON object counts as a failed try.
        """
        return f"{self._line.url}/{self.role}/{'json' if json_replies else 'text'}/v1"

    def _read(self, response: Body, parse: Parse, unread: list[str]) -> list[Any]:
        text = response["choices"][0]["message"]["content"] or ""
        try:
            return [parse(text)]
        except ValueError as error:
            unread.append(text)
            if len(unread) == READINGS:
                cause = f"llm.{self.role} gave {READINGS} replies that could not be read: {error}"
                raise UnusableReply(cause) from None
        return []


def reply_to(llm: HelperLLM, request: Body) -> dict[str, Any]:
    """The whole message, with any tool calls."""
    return dict(llm._line.complete(llm.role, request)["choices"][0]["message"])
