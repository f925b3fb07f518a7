"""Serves the policy to one episode's agent on loopback. Each call waits for the policy's next action."""

import asyncio
import re
import secrets
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from counterturn.envs.agent.apis.api import Api
from counterturn.envs.agent.apis.request import Request
from counterturn.envs.agent.apis.routes import COUNTING, Apis, token_count
from counterturn.envs.agent.marks import is_to_be_trained
from counterturn.envs.agent.process.episode import LIMIT
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.completions import listen

PATIENT_SECONDS = 120.0
"""A client that waits this long is taken to have a library's default timeout, and not one that the agent chose."""
PROCESSING = b"HTTP/1.1 102 Processing\r\n\r\n"
"""Restarts a client's timeout for reading. It is an interim response, so the real one may still have any status."""
PREFIX = re.compile(r"^(openai/(deployments/[^/]+/)?)?(v1/)*")
"""Matches what clients put before an API's path, whether or not their base URL ends in `/v1`."""


@dataclass(eq=False)
class Call:
    """Holds one call of the agent, and what became of it."""

    api: Api
    request: Request
    trained: bool
    after: int
    """How many replies had been given when it came."""
    attempt: str
    """How often the client says that it has retried."""
    patient: bool = False
    """Whether it has waited for `PATIENT_SECONDS`."""
    response: asyncio.Future[web.Response] = field(default_factory=asyncio.Future)
    delivered: asyncio.Future[bool] = field(default_factory=asyncio.Future)
    """Whether the response was written to the client's connection. It is false as soon as the client has left."""

    def repeats(self, earlier: "Call") -> bool:
        """Returns whether this is a client's automatic retry of an earlier call."""
        is_next = earlier.attempt.isdecimal() and self.attempt == str(int(earlier.attempt) + 1)
        return is_next and self.request.body == earlier.request.body


class Endpoint:
    """Owns one episode's HTTP server, and the queue of calls that await the policy.

    It serves URLs with its own `secret`, and those with the `shared` one of clients that were made at import.
    """

    def __init__(self, shared: str) -> None:
        self.secret = secrets.token_hex(16)
        self._shared = shared
        self.replies = 0
        self.refusal = ""
        """Why the latest request could not be served, if it could not."""
        self._apis = Apis()
        self._queue: deque[Call] = deque()
        self._changed = asyncio.Event()

    async def open(self) -> int:
        """Starts the server, and returns its port."""
        self._server, address = await listen("/{secret}/{path:.*}", self._serve)
        return urlsplit(address).port or 0

    async def close(self) -> None:
        """Stops the server."""
        await self._server.cleanup()

    def wake(self, _: object = None) -> None:
        """Makes a waiting `next_call` look again. It can serve as a future's callback."""
        self._changed.set()

    async def next_call(self, agent: asyncio.Future[Any]) -> Call | None:
        """Returns the oldest call that is still awaited, or None once the agent has ended, which must call `wake`."""
        while not agent.done():
            if not self._queue:
                self._changed.clear()
                await self._changed.wait()
            elif not (call := self._queue.popleft()).delivered.done():
                return call
        return None

    async def answer(self, call: Call, action: Message) -> Call | None:
        """Sends the policy's action in response to a call, and returns the call that got it, or None if none did.

        If a patient client has given up and asked the same again, the new call gets it. It would otherwise start to
        wait all over, and give up again.
        """
        self.replies += 1
        if call.delivered.done() and call.patient:
            waiting = (other for other in self._queue if not other.delivered.done())
            if again := next((other for other in waiting if other.request.body == call.request.body), None):
                self._queue.remove(call := again)
        call.response.set_result(call.api.respond(call.request, action))
        return call if await asyncio.shield(call.delivered) else None

    def refuse_waiting(self, taken: Call) -> bool:
        """Refuses `taken` and every queued call as too long a prompt, and returns whether any was still awaited."""
        awaited = [call for call in (taken, *self._queue) if not call.delivered.done()]
        self._queue.clear()
        for call in awaited:
            call.response.set_result(call.api.overflow(LIMIT))
        return bool(awaited)

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        api = self._apis.at(path := PREFIX.sub("", request.match_info["path"].lstrip("/")))
        if request.match_info["secret"] not in (self.secret, self._shared):
            return api.refuse("This address is not that of an episode under way.", 404)
        if (listing := self._apis.listing(path)) is not None:
            return listing
        body = None
        try:
            with suppress(ValueError, LookupError, RecursionError):
                body = await request.json()
            if path in COUNTING:
                return token_count(api.read(body))
            attempt = request.headers.get("X-Stainless-Retry-Count", "")[:9]
            call = Call(api, api.read(body), is_to_be_trained(body, request.headers), self.replies, attempt)
        except (InputError, web.HTTPRequestEntityTooLarge) as error:
            self.refusal = str(error)
            return api.refuse(self.refusal)
        self.refusal = ""
        self._queue.append(call)
        self.wake()
        return await _deliver(call, request)


def _skips_interim(headers: Mapping[str, str]) -> bool:
    """Returns whether a client is known to skip `PROCESSING`. Python's `http.client` would take it for the response.

    Frameworks replace the SDKs' user agent, and leave the header that names their language.
    """
    is_sdk = headers.get("X-Stainless-Lang") in ("python", "js")
    agent = headers.get("User-Agent", "")
    return is_sdk or agent.startswith(("python-httpx", "undici")) or agent == "node"


async def _deliver(call: Call, request: web.Request) -> web.StreamResponse:
    """Waits for a call's response and writes it. If the client leaves first, this is cancelled."""
    delivered = False
    try:
        while not (await asyncio.wait([call.response], timeout=PATIENT_SECONDS))[0]:
            call.patient = True
            if request.transport and _skips_interim(request.headers):
                request.transport.write(PROCESSING)
        response = call.response.result()
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
            delivered = True
        return response
    finally:
        call.delivered.set_result(delivered)
