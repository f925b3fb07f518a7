"""Serves chat completions to one episode's agent on loopback. Each call waits for the policy's next action."""

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from counterturn.envs.agent.requests import Request, read_request
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken
from counterturn.envs.toolkit.completions import completion, listen, refuse, respond

LIMIT = "The episode has reached rollout.max_turns or rollout.max_context."
OVERFLOW = "context_length_exceeded"
"""OpenAI's code for a prompt that is too long."""


@dataclass(frozen=True)
class Waiting:
    """Holds one call of the agent that awaits its response."""

    request: Request
    body: Body
    after: int
    """How many replies had been given when it came."""
    response: asyncio.Future[web.Response]


class Endpoint:
    """Owns one episode's HTTP server, and the queue of calls that await the policy."""

    def __init__(self) -> None:
        self.replies = 0
        self.refusal = ""
        """Why the latest request could not be served, if it could not."""
        self._queue: deque[Waiting] = deque()
        self._changed = asyncio.Event()

    async def open(self) -> str:
        """Starts the server and returns its base URL, which holds a secret."""
        base = f"/{secrets.token_hex(16)}/v1"
        self._server, address = await listen(f"{base}/{{path:.*}}", self._serve)
        return address + base

    async def close(self) -> None:
        """Stops the server."""
        await self._server.cleanup()

    def wake(self, _: object = None) -> None:
        """Makes a waiting `next_call` look again. It can serve as a future's callback."""
        self._changed.set()

    async def next_call(self, agent: asyncio.Future[Any]) -> Waiting | None:
        """Returns the oldest call that is still awaited, or None once the agent has ended, which must call `wake`."""
        while not agent.done():
            if not self._queue:
                self._changed.clear()
                await self._changed.wait()
            elif not (call := self._queue.popleft()).response.done():
                return call
        return None

    def answer(self, call: Waiting, action: Message) -> None:
        """Sends the policy's action as the response to a call, cut at the call's first stop string."""
        self.replies += 1
        if call.response.done():
            return
        message = _reply(action)
        usage = action["usage"]
        reason = "length" if usage["cut"] else "stop"
        model = str(call.body.get("model"))
        if ends := [at for stop in call.request.stops if (at := message["content"].find(stop)) >= 0]:
            message["content"] = message["content"][: min(ends)]
            reason = "stop"
            message.pop("tool_calls", None)
        response = completion(secrets.token_hex(8), model, message, reason, usage["context"], usage["action"])
        call.response.set_result(respond(call.body, response))

    def refuse_waiting(self, taken: Waiting) -> None:
        """Answers `taken` and every queued call with OpenAI's error for a prompt that is too long."""
        for call in (taken, *self._queue):
            if not call.response.done():
                call.response.set_result(refuse(LIMIT, 400, code=OVERFLOW))

    async def _serve(self, request: web.Request) -> web.Response:
        if (path := request.match_info["path"]) != "chat/completions":
            self.refusal = f"The policy is served as chat/completions, and not as {path}."
            return refuse(self.refusal, 404)
        try:
            body = await request.json()
            call = Waiting(read_request(body), body, self.replies, asyncio.get_running_loop().create_future())
        except (InputError, ValueError) as error:
            self.refusal = str(error)
            return refuse(self.refusal, 400)
        self.refusal = ""
        self._queue.append(call)
        self.wake()
        return await call.response


def _reply(action: Message) -> Message:
    """Returns the action with its reasoning in `reasoning_content`, as the server of a reasoning model does."""
    text = action["content"]
    message = {"role": "assistant", "content": spoken(text)}
    if message["content"] != text:
        reasoning = text.rpartition("</think>")[0] or text.partition("<think>")[2]
        message["content"] = message["content"].lstrip()
        message["reasoning_content"] = reasoning.replace("<think>", "").strip()
    return message | ({"tool_calls": action["tool_calls"]} if action.get("tool_calls") else {})
