"""A helper LLM behind an OpenAI-compatible URL."""

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from counterturn.actors.llm.openai_errors import LIMIT, OLD_LIMIT, OPTIONAL, adapted, refusal, refused_part
from counterturn.actors.llm.protocol import ChatRequest, Completion, LLMError
from counterturn.actors.llm.roles import Role, RoleGroup
from counterturn.envs.core.errors import require
from counterturn.envs.core.llm import Body
from counterturn.envs.core.speech import storable
from counterturn.envs.toolkit.completions import whole_call

CHARACTERS_PER_TOKEN = 4
"""Tokens are estimated by this where a server reports no usage."""


def read_key(name: str, role: Role) -> str:
    """Returns the role's API key from the environment, or an empty one if the role names no variable."""
    key = os.environ.get(role.key, "").strip() if role.key else ""
    require(key or not role.key, f"The environment variable that {name}.key names is not set where {name} runs.")
    require(key.isascii() and key.isprintable(), f"The environment variable that {name}.key names holds no valid key.")
    return key


class UrlModel:
    """Sends requests to one server, and remembers which of their fields it does not support."""

    dead = False

    def __init__(self, group: RoleGroup) -> None:
        name, role = next(iter(group.roles.items()))
        self._roles = group.roles
        self._key = read_key(name, role)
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
        self._refused: set[str] = set()

    async def complete(self, call: ChatRequest, request: Body, seed: int) -> Completion:
        """Returns the server's reply. A field that it calls unsupported is left out, unless `extra` sets it."""
        role = self._roles[call.role]
        refused = set(self._refused)
        overridden = {*role.extra, *[LIMIT] * (OLD_LIMIT in role.extra)}
        request = {key: value for key, value in request.items() if value is not None and key not in overridden}
        while True:
            body = adapted(request, refused)
            status, headers, text = await self._post(body | role.extra | {"model": role.model})
            if status not in (400, 422) or not (part := refused_part(text, body)):
                break
            refused.add(part)
        if status != 200:
            raise refusal(status, headers, self._without_key(text))
        # Only a success shows that the error was read rightly.
        for key in (refused - self._refused).intersection(OPTIONAL):
            print(f"Warning: The server of {call.role} refuses {key}, so it is left out.", file=sys.stderr)
        self._refused |= refused
        try:
            return _completion(json.loads(text), request, f"call_{seed:x}_{len(request['messages'])}")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise LLMError(f"the answer was no chat completion: {self._without_key(text)[:100]!r}") from None

    async def _post(self, body: Body) -> tuple[int, Mapping[str, str], str]:
        """Returns the response's status, headers and text. A proxy may send 200, with the real status in the body."""
        try:
            async with self._session.post(self._url, json=body, headers=self._headers, allow_redirects=False) as reply:
                status, text = reply.status, await reply.text("utf-8-sig", "replace")
        except aiohttp.ClientError as error:
            raise LLMError(self._without_key(f"{type(error).__name__}: {error}")) from None
        if status == 200 and '"error"' in text:
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                if 400 <= (code := int(json.loads(text)["error"]["code"])) < 600:
                    status = code
        return status, reply.headers, text

    async def close(self) -> None:
        await self._session.close()

    def _without_key(self, text: str) -> str:
        """Removes secrets from a text. Servers repeat a key that they refuse, and errors name a proxy's password."""
        text = re.sub(r"://[^/\s]*@", "://", text)
        return text.replace(self._key, "[key]") if self._key else text


def _completion(response: Body, request: Body, call_prefix: str) -> Completion:
    """Reads a response in any of the forms that servers send, and returns its message in OpenAI's own."""
    choice = response["choices"][0]
    usage = response.get("usage") or {}
    given = choice["message"]
    content = given.get("content") or ""
    message: Body = {"role": "assistant", "content": storable(_text(content))}
    calls = given.get("tool_calls") or [{"function": function} for function in [given.get("function_call")] if function]
    if calls:
        message["tool_calls"] = [_call(call, f"{call_prefix}_{index}") for index, call in enumerate(calls)]
        if isinstance(reasoning := given.get("reasoning_content"), str):  # Some servers demand it back with the calls.
            message["reasoning_content"] = storable(reasoning)
    reasoned = (
        not (message["content"].strip() or calls)
        or any(given.get(key) for key in ("reasoning_content", "reasoning", "reasoning_details"))
        or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        or (isinstance(content, list) and any(map(_is_reasoning, content)))
    )
    prompt_tokens, completion_tokens = (
        int(usage.get(key) or len(json.dumps(text, ensure_ascii=False)) // CHARACTERS_PER_TOKEN)
        for key, text in (("prompt_tokens", request), ("completion_tokens", given))
    )
    # Some servers count reasoning in the total alone.
    hidden = max(0, int(usage.get("total_tokens") or 0) - prompt_tokens - completion_tokens)
    reason = str(choice.get("finish_reason") or "stop").lower()
    reason = "length" if reason in ("max_tokens", "model_length") else reason
    return Completion(message, reason, prompt_tokens, completion_tokens + hidden, bool(reasoned or hidden))


def _text(content: Any) -> str:
    """Returns the text of a message's content, which may be a list of parts, less the parts that are reasoning."""
    if isinstance(content, list):
        return "".join(_text(part) for part in content if not _is_reasoning(part))
    if isinstance(content, dict) and "type" in content:
        return _text(content.get("text") or "")
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and bool(part.get("thought") or re.search("think|reason", str(part.get("type"))))


def _call(call: Body, identity: str) -> Body:
    function = call["function"]
    if not isinstance(function["name"], str):
        raise TypeError("A call's name is text.")
    whole = whole_call(call | {"function": function | {"arguments": function.get("arguments") or {}}}, identity)
    return whole | {"id": str(whole["id"])}
