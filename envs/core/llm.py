"""Connects an environment to its helper LLMs, such as a simulated user, an oracle or a judge."""

import asyncio
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from counterturn.envs.core.errors import HelperError, UnusableReply
from counterturn.envs.core.replies import without_reasoning

Body = dict[str, Any]
"""A request or a response of OpenAI's chat completions."""
Parse = Callable[[str], Any]

READINGS = 3
"""How many replies may be unreadable before the call raises `UnusableReply`."""
LONGEST_REPEATED = 4000
"""How many characters of an unreadable reply are shown to the model again."""
UNUSABLE = "unusable_reply"
"""The error code with which the gateway sends an `UnusableReply` over HTTP."""


class Reminder(ValueError):
    """A parser's error whose text is sent to the model as it is, for a conversation that is not in English."""


@dataclass
class LLMChannel:
    """Sends one episode's requests to the sandbox's LLM gateway. This class uses HTTP, as another process must."""

    url: str
    """The gateway's address, with a secret that identifies the episode."""
    roles: list[str]

    def complete(self, role: str, request: Body) -> Body:
        """Sends a chat completion request to a role's model, and returns the response or raises `HelperError`."""
        post = urllib.request.Request(f"{self.url}/{role}/text/v1/chat/completions", json.dumps(request).encode())
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post) as response:
                return dict(json.load(response))
        except urllib.error.HTTPError as error:
            failure = json.load(error)["error"]
            raise (UnusableReply if failure.get("code") == UNUSABLE else HelperError)(failure["message"]) from None

    async def complete_async(self, role: str, request: Body) -> Body:
        """Does what `complete` does, without blocking the event loop."""
        return await asyncio.to_thread(self.complete, role, request)


@dataclass(frozen=True)
class HelperLLM:
    """Asks a role's model on behalf of the current episode.

    A call that fails makes the episode fail, even if the environment catches the error.
    """

    _channel: LLMChannel
    role: str

    def ask(self, messages: list[dict[str, Any]], parse: Parse = str, **request: Any) -> Any:
        """Returns the reply's text, or what `parse` makes of it.

        Where `parse` raises `ValueError`, the model is shown the error's text and asked again.
        """
        reading = Reading(self.role, {"messages": messages, **request}, lambda message: parse(message["content"]))
        while not reading.accepts(self._channel.complete(self.role, reading.request)):
            pass
        return reading.result

    async def ask_async(self, messages: list[dict[str, Any]], parse: Parse = str, **request: Any) -> Any:
        """Does what `ask` does, for an environment whose methods are `async`."""
        reading = Reading(self.role, {"messages": messages, **request}, lambda message: parse(message["content"]))
        while not reading.accepts(await self._channel.complete_async(self.role, reading.request)):
            pass
        return reading.result

    def base_url(self, *, json_replies: bool = False) -> str:
        """Returns the URL for a package that brings its own OpenAI client. Any API key and model name will do.

        With `json_replies`, a reply that holds no JSON object counts as a failed try.
        """
        return f"{self._channel.url}/{self.role}/{'json' if json_replies else 'text'}/v1"


@dataclass
class Reading:
    """Tracks one question to a helper LLM, and extends its request with what was wrong with each unreadable reply."""

    role: str
    request: Body
    parse: Callable[[dict[str, Any]], Any]
    result: Any = None
    unread: int = 0

    def accepts(self, response: Body) -> bool:
        """Tells whether the reply could be read into `result`. The last unreadable one raises `UnusableReply`."""
        choice = response["choices"][0]
        text = without_reasoning(choice["message"].get("content") or "")
        try:
            self.result = self.parse(choice["message"] | {"content": text})
        except ValueError as error:
            self.unread += 1
            if self.unread == READINGS:
                cause = f"llm.{self.role} gave {READINGS} replies that could not be read: {error}"
                raise UnusableReply(cause) from None
            self.request = corrected(self.request, text, error, cut=choice.get("finish_reason") == "length")
            return False
        return True


def corrected(request: Body, reply: str, problem: Exception, *, cut: bool) -> Body:
    """Returns the request followed by the unusable reply and a message that says what was wrong with it.

    A model at temperature 0 would give the same reply to the same request.
    """
    note = f"Your reply could not be used: {str(problem)[:500].rstrip('.')}."
    note += " It was cut off at the token limit, so be brief." if cut else ""
    note += " Reply again, and do not mention this note."
    exchange = [
        {"role": "assistant", "content": reply[-LONGEST_REPEATED:] or "(empty)"},
        {"role": "user", "content": str(problem) if isinstance(problem, Reminder) else note},
    ]
    return request | {"messages": [*request["messages"], *exchange]}


def ask_for_message(llm: HelperLLM, request: Body, parse: Callable[[dict[str, Any]], Any]) -> Any:
    """Does what `HelperLLM.ask` does, but gives `parse` the whole message with its tool calls."""
    reading = Reading(llm.role, request, parse)
    while not reading.accepts(llm._channel.complete(llm.role, reading.request)):
        pass
    return reading.result
