"""Makes calls through a server that the recipe names, in ToolBench's protocol."""

import asyncio
import json
import os
from dataclasses import dataclass
from typing import Any

import aiohttp

from counterturn.envs.benchmarks.toolbench.recordings import REFUSED_FOR_LOAD, read_response
from counterturn.envs.benchmarks.toolbench.tasks import Response
from counterturn.envs.core.errors import RunError, require
from counterturn.envs.core.waiting import waiting
from counterturn.envs.toolkit.credentials import require_plain_url, require_variable

TRIES = 3
LONGEST_WAIT = 60
MOST_BYTES = 2**20
TOO_LARGE = Response(error="The response is too large.")
"""This is shown to the policy, whose arguments may be the cause."""
OVERLOAD = "Too many requests"
"""ToolBench's server reports a rate limit for any response with these words, even one that repeats an argument."""

NO_API = {"tool_name": "no_such_tool", "api_name": "no_such_api", "tool_input": "{}"}
"""This call probes the server. It changes nothing, and a working server answers it with an error message."""


def could_be_code(arguments: dict[str, Any]) -> bool:
    """Returns whether arguments could inject code into the server.

    ToolBench's server pastes each name, and each string between double quotes, into a call that it runs as Python.
    """
    texts = "".join(value for value in arguments.values() if isinstance(value, str))
    return '"' in texts or "\\" in texts or not all(name.isidentifier() for name in arguments)


class Refused(Exception):
    """Signals that the server did not accept the call, so it is safe to send again."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.wait = min(int(retry_after), LONGEST_WAIT) if retry_after.isdecimal() else None


class CallFailed(RunError):
    """Signals that the server accepted a call and gave no usable reply.

    It may have had its effect, so it is not retried.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(f"The server at env.url failed: {cause}.")
        self.cause = cause


@dataclass(frozen=True)
class Server:
    """Calls APIs through a ToolBench server. Each reply has a time-out of `seconds`, and is cut at `characters`."""

    url: str
    key: str
    """Names the environment variable that holds the key. It is empty for a server without one."""
    seconds: float
    characters: int

    def __post_init__(self) -> None:
        require_plain_url("env.url", self.url)
        require_variable("env.key", self.key)
        secret = self._secret()
        require(
            not self.key or (secret and secret.isascii() and secret.isprintable()),
            "env.key must be the name of an environment variable that is set to one line of ASCII.",
        )

    def call(self, route: dict[str, str], arguments: dict[str, Any]) -> Response:
        """Returns the API's response. It raises `RunError` only if the server fails whatever it is asked."""
        secret = self._secret()
        body = {**route, "tool_input": json.dumps(arguments), "strip": "truncate", "toolbench_key": secret}
        with waiting():
            response = asyncio.run(self._answer(body))
        # An error may quote the request.
        texts = (text.replace(secret, "[key]") if secret else text for text in response)
        return Response(*(text if len(text) <= self.characters else f"{text[: self.characters]}..." for text in texts))

    def _secret(self) -> str:
        return os.environ.get(self.key, "").strip() if self.key else ""

    async def _answer(self, body: dict[str, str]) -> Response:
        """Shows a failed call to the policy if the server still answers, so that a slow API is no way out of a loss."""
        try:
            return await self._post_with_retries(body)
        except CallFailed as failure:
            await self._post_with_retries(body | NO_API)
            return Response(error=f"The API failed: {failure.cause}.")

    async def _post_with_retries(self, body: dict[str, str]) -> Response:
        """Sends a call, and retries it while the server refuses it. Any other failure raises `CallFailed`."""
        for attempt in range(1, TRIES + 1):
            try:
                return await self._post(body)
            except Refused as refusal:
                cause = f"{refusal}, {attempt} times"
                if attempt < TRIES:
                    await asyncio.sleep(attempt**2 if refusal.wait is None else refusal.wait)
                continue
            except TimeoutError:
                cause = f"no whole reply in env.timeout={self.seconds:g} seconds"
            except aiohttp.ClientResponseError as error:
                cause = f"HTTP {error.status}"
            except aiohttp.ClientError as error:
                cause = type(error).__name__
            except (ValueError, LookupError, TypeError, RecursionError):
                cause = 'its reply is not JSON with "error" and "response"'
            raise CallFailed(cause)
        raise RunError(f"The server at env.url failed: {cause}.")

    async def _post(self, body: dict[str, str]) -> Response:
        headers = {"toolbench_key": body["toolbench_key"]}
        content = b""
        timeout = aiohttp.ClientTimeout(total=self.seconds)
        try:
            # A redirect would take the key to an address that the recipe does not name.
            async with aiohttp.request(
                "POST", self.url, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as reply:
                if reply.status in (429, 503):
                    raise Refused(f"HTTP {reply.status}", reply.headers.get("Retry-After", ""))
                if reply.status != 200:
                    raise aiohttp.ClientResponseError(reply.request_info, (), status=reply.status)
                async for chunk in reply.content.iter_any():
                    if len(content := content + chunk) > MOST_BYTES:
                        return TOO_LARGE
        except aiohttp.ClientConnectorError as error:
            raise Refused("no connection") from error
        response = read_response(json.loads(content))
        echoed = response.error.startswith(OVERLOAD) and OVERLOAD.lower() in body["tool_input"].lower()
        if response.error in REFUSED_FOR_LOAD and not echoed:
            raise Refused("a rate limit", reply.headers.get("Retry-After", ""))
        return response
