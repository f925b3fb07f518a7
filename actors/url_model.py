"""A helper LLM behind an OpenAI-compatible URL."""

import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from counterturn.actors.helper import Completion, Question, Refusal
from counterturn.actors.roles import Cast, Role
from counterturn.envs.errors import require
from counterturn.envs.llm import Body

PASSING = (408, 409, 425, 429)
"""The statuses below 500 after which another try may succeed."""
CHARACTERS_PER_TOKEN = 4
"""For a server that reports no usage."""


def read_key(name: str, role: Role) -> str:
    key = os.environ.get(role.key, "").strip() if role.key else ""
    require(key or not role.key, f"The environment variable that {name}.key names is not set where {name} runs.")
    require(key.isascii() and key.isprintable(), f"The environment variable that {name}.key names holds no valid key.")
    return key


class UrlModel:
    dead = False

    def __init__(self, cast: Cast) -> None:
        name, role = next(iter(cast.roles.items()))
        self._roles, self._key = cast.roles, read_key(name, role)
        self._url = f"{role.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        address = urlsplit(self._url)
        direct = address.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(address.netloc)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=None if direct else getproxies().get(address.scheme),
        )
        self._headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}

    async def complete(self, question: Question, request: Body, seed: int) -> Completion:
        role = self._roles[question.role]
        body = request | role.extra | {"model": role.model}
        try:
            async with self._session.post(self._url, json=body, headers=self._headers, allow_redirects=False) as reply:
                text = await reply.text("utf-8", "replace")
        except aiohttp.ClientError as error:
            raise Refusal(self._without_key(f"{type(error).__name__}: {error}")) from None
        if reply.status != 200:
            after = _retry_after(reply.headers)
            asked = f" (Retry-After {after:.0f} s)" if after else ""
            cause = f"HTTP {reply.status}{asked}: {' '.join(self._without_key(text).split())[:300]}"
            raise Refusal(cause, final=reply.status < 500 and reply.status not in PASSING, after=after)
        try:
            return _completion(json.loads(text), request)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Refusal(f"the answer was no chat completion: {self._without_key(text)[:100]!r}") from None

    async def close(self) -> None:
        await self._session.close()

    def _without_key(self, text: str) -> str:
        """Servers repeat a key that they refuse, and an error names a proxy with its password."""
        text = re.sub(r"://[^/\s]*@", "://", text)
        return text.replace(self._key, "[key]") if self._key else text


def _completion(response: Body, request: Body) -> Completion:
    choice, usage = response["choices"][0], response.get("usage") or {}
    content, calls = choice["message"].get("content") or "", choice["message"].get("tool_calls")
    message = {"role": "assistant", "content": content.encode(errors="replace").decode()}
    if calls:
        message["tool_calls"] = calls
    counts = [
        int(usage.get(key) or len(json.dumps(text, ensure_ascii=False)) // CHARACTERS_PER_TOKEN)
        for key, text in (("prompt_tokens", request), ("completion_tokens", message))
    ]
    return Completion(message, str(choice.get("finish_reason") or "stop"), *counts)


def _retry_after(headers: Mapping[str, str]) -> float:
    """The standard header holds seconds or a date. OpenAI's own client first reads one with milliseconds."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["Retry-After-Ms"]) / 1000)
    with suppress(ValueError):
        return max(0.0, float(headers.get("Retry-After", 0)))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time())
    return 0
