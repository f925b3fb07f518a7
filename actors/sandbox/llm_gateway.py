"""Carries the calls of a process's environments to the helper LLMs, and records them for their episodes."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from queue import SimpleQueue

from aiohttp import web

from counterturn.actors.llm.protocol import ChatRequest, Completion
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.sandbox.threads import SharedLoop, hand_over
from counterturn.envs.core.errors import HelperError, UnusableReply
from counterturn.envs.core.llm import UNUSABLE, Body, LLMChannel
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.toolkit.completions import completion, listen, refuse, respond

Ask = Callable[[ChatRequest], Awaitable[Completion]]
FAILED_DEPENDENCY = 424
"""Clients do not try again after this status."""
OVER = "The episode is over."
NOTES = ("llm", "call", "asked", "reset", "finish_reason", "prompt_tokens", "completion_tokens", "seconds")
"""The keys that a recorded reply holds beside those of its message."""


class OpenChannel(LLMChannel):
    """One episode's channel to the helper LLMs, called in this process or over HTTP.

    It owns the episode's calls in flight, their recorded replies, and the first failure.
    """

    def __init__(self, url: str, sections: dict[str, str], ask: Ask, episode: str, seed: int) -> None:
        super().__init__(url, list(sections))
        self._sections = sections
        self._ask = ask
        self._episode = episode
        self._seed = seed
        self._loop = asyncio.get_running_loop()
        self._asked = 0
        self.calls: dict[asyncio.Task[Body], str] = {}
        """The calls in flight, with their roles."""
        self.replies: list[Message] = []
        self.recorded: list[Message] | None = None
        """In a replay, the replies that are still to be given."""
        self.failure: Exception | None = None

    def complete(self, role: str, request: Body) -> Body:
        if (running := asyncio._get_running_loop()) is self._loop or isinstance(running, SharedLoop):
            raise TypeError("In an environment with an async method, call `await llm.ask_async(...)`, not `llm.ask`.")
        ended: SimpleQueue[asyncio.Task[Body]] = SimpleQueue()
        self._loop.call_soon_threadsafe(lambda: self._start(role, request).add_done_callback(ended.put))
        if (call := ended.get()).cancelled():
            raise HelperError(OVER)
        return call.result()

    async def complete_async(self, role: str, request: Body) -> Body:
        if (loop := asyncio.get_running_loop()) is self._loop:
            return await self.answer(role, request)
        ended: asyncio.Future[asyncio.Task[Body]] = loop.create_future()
        started: list[asyncio.Task[Body]] = []

        def start() -> None:
            started.append(call := self._start(role, request))
            call.add_done_callback(partial(hand_over, ended))

        self._loop.call_soon_threadsafe(start)
        try:
            return (await ended).result()
        except asyncio.CancelledError:  # The step may end before the cancellation has crossed to the other loop.
            self._abandoned(role)
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(lambda: started[0].cancel())
            raise

    async def answer(self, role: str, request: Body, wants_json: bool = False) -> Body:
        """Returns a role's chat completion. After one failure it raises at once, so nothing more is spent."""
        try:
            return await self._start(role, request, wants_json)
        except asyncio.CancelledError:
            self._abandoned(role)
            raise

    def fail(self, error: Exception) -> Exception:
        """Records the error, unless there was an earlier one, and returns it."""
        self.failure = self.failure or error
        return error

    def end(self) -> None:
        """Cancels the calls in flight, and makes later ones raise."""
        self.fail(HelperError(OVER))
        for call in self.calls:
            call.cancel()

    def _abandoned(self, role: str) -> None:
        """Fails the episode of a caller that gave up, since it may go on as if it had been answered."""
        self.fail(HelperError(f"The environment did not wait for the reply of llm.{role}."))

    def _start(self, role: str, request: Body, wants_json: bool = False) -> asyncio.Task[Body]:
        """Starts a call as a task that `end` can cancel. It must run on the channel's own loop."""
        self.calls[call := self._loop.create_task(self._call(role, request, wants_json))] = role
        call.add_done_callback(self._ended)
        return call

    def _ended(self, call: asyncio.Task[Body]) -> None:
        del self.calls[call]
        if not call.cancelled():
            call.exception()  # It is in `failure`, so asyncio need not log one that nobody waits for any more.

    async def _call(self, role: str, request: Body, wants_json: bool) -> Body:
        if self.failure:
            raise (UnusableReply if isinstance(self.failure, UnusableReply) else HelperError)(str(self.failure))
        self._asked += 1
        try:
            seed = derive_seed(self._seed, self._asked)
            section = self._sections[role]
            chat_request = ChatRequest(
                role=section, request=_forwarded(request), episode=self._episode, seed=seed, wants_json=wants_json
            )
            return await self._response(role, chat_request, self._asked)
        except ActorDied:
            raise self.fail(HelperError(f"The actors of llm.{role} died under a call.")) from None
        except Exception as error:
            raise self.fail(error) from None

    async def _response(self, role: str, chat_request: ChatRequest, number: int) -> Body:
        began = time.perf_counter()
        asked = f"{derive_seed(role, json.dumps(chat_request.request, sort_keys=True)):x}"
        reply = await self._ask(chat_request) if self.recorded is None else _take_recorded(self.recorded, role, asked)
        usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
        if self.recorded is None:
            notes = {"llm": role, "call": number, "asked": asked, "finish_reason": reply.finish_reason, **usage}
            self.replies.append(reply.message | notes | {"seconds": time.perf_counter() - began})
        return completion(f"{chat_request.seed:x}", role, reply.message, reply.finish_reason, *usage.values())


def _take_recorded(replies: list[Message], role: str, asked: str) -> Completion:
    reply = next((recorded for recorded in replies if recorded["asked"] == asked), None)
    if reply is None:
        raise HelperError(f"The replay differs from the record: it asks llm.{role} something else.")
    replies.remove(reply)
    message = {key: value for key, value in reply.items() if key not in NOTES}
    return Completion(message, reply["finish_reason"], reply["prompt_tokens"], reply["completion_tokens"])


def _forwarded(request: Body) -> Body:
    if not (isinstance(request, dict) and isinstance(request.get("messages"), list) and request["messages"]):
        raise HelperError('A helper LLM was sent a request without "messages".')
    if request.get("n") not in (None, 1):
        raise HelperError("A helper LLM gives one reply to a request, and was asked for more.")
    dropped = ("model", "n", "stream", "stream_options")
    return {
        "max_completion_tokens" if key == "max_tokens" else key: value
        for key, value in request.items()
        if key not in dropped and value is not None
    }


class Gateway:
    """Serves OpenAI's chat completions on loopback, under a secret path for each episode."""

    def __init__(self, sections: Sequence[str], ask: Ask) -> None:
        self._sections, self._ask = sections, ask
        self._channels: dict[str, OpenChannel] = {}

    async def open(self) -> None:
        """Starts the HTTP server."""
        self._runner, self._address = await listen("/{secret}/{role}/{kind}/v1/{path:.*}", self._serve)

    async def close(self) -> None:
        """Stops the HTTP server."""
        await self._runner.cleanup()

    def connect(self, episode: str, seed: int, evaluating: bool) -> OpenChannel:
        """Opens a channel for an episode. In an evaluation, a role under `eval.llm` replaces that under `llm`."""
        prefixes = ("llm.", "eval.llm.") if evaluating else ("llm.",)
        sections = {
            name.removeprefix(lead): name for lead in prefixes for name in self._sections if name.startswith(lead)
        }
        secret = secrets.token_hex(16)
        channel = self._channels[secret] = OpenChannel(f"{self._address}/{secret}", sections, self._ask, episode, seed)
        return channel

    def disconnect(self, channel: OpenChannel) -> None:
        """Ends a channel, and stops serving its path."""
        channel.end()
        self._channels.pop(channel.url.rpartition("/")[2], None)

    async def _serve(self, request: web.Request) -> web.Response:
        secret, role, kind, path = request.match_info.values()
        if not (channel := self._channels.get(secret)):
            return refuse(OVER, 404, "helper_error")
        try:
            if path != "chat/completions" or role not in channel.roles:
                raise HelperError(
                    f"The gateway serves chat/completions of {', '.join(channel.roles)}, and not {path!r}."
                )
            body = await request.json()
            response = await channel.answer(role, body, wants_json=kind == "json")
        except Exception as error:
            code = UNUSABLE if isinstance(error, UnusableReply) else None
            return refuse(str(channel.fail(error)), FAILED_DEPENDENCY, "helper_error", code)
        return respond(body, response)
