"""Searches through a service that the recipe names, in Serper's or SearXNG's protocol."""

import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import urlencode

from counterturn.envs.core.errors import RunError, require
from counterturn.envs.core.waiting import waiting
from counterturn.envs.toolkit.credentials import require_plain_url

T = TypeVar("T")
Hit = tuple[str, str]
"""A title and a snippet."""

TRIES = 3
SECONDS = 30
LONGEST_WAIT = 30
LONGEST_QUERY = 400
"""The most characters of a query. A service refuses a long one, with which the policy could fail its episode."""

CONTROL = "weather"
"""A query for which any working service has results."""


@dataclass(frozen=True)
class Service:
    """Sends queries to one search service, with retries."""

    url: str
    key: str
    """The name of the environment variable that holds the API key, or an empty string."""

    def __post_init__(self) -> None:
        require_plain_url("env.search_url", self.url)
        # The name is left out of the message, in case it is the key itself.
        require(
            not self.key or os.environ.get(self.key, "").strip(),
            "env.search_key must be the name of an environment variable that is set.",
        )

    def find(self, query: str, count: int) -> list[Hit]:
        """Returns at most `count` hits, in Serper's protocol. Raises `RunError` only if the service is down."""
        return results_of(query, lambda text: self.ask_serper(text, count, _hits))[:count]

    def ask_serper(self, query: str, count: int, read: Callable[[Any], T]) -> T:
        """Sends a query in Serper's protocol, and returns what `read` makes of the JSON reply."""
        body = json.dumps({"q": query[:LONGEST_QUERY], "num": count}).encode()
        request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
        return _retried(self._with_key(request, "X-API-KEY"), read, "organic")

    def ask_searxng(self, query: str, read: Callable[[Any], T]) -> T:
        """Sends a query in SearXNG's protocol, and returns what `read` makes of the JSON reply."""
        # SearXNG takes "!!g" as a wish to be redirected to that engine, and "!x", ":x" and "<1" as settings.
        plain = " ".join(word.lstrip("!:<") for word in query.split())
        request = urllib.request.Request(f"{self.url}?{urlencode({'q': plain, 'format': 'json'})}")
        return _retried(self._with_key(request, "Authorization", "Bearer "), read, "results")

    def _with_key(self, request: urllib.request.Request, header: str, scheme: str = "") -> urllib.request.Request:
        if self.key:
            request.add_unredirected_header(header, scheme + os.environ[self.key].strip())
        return request


def results_of(query: str, ask: Callable[[str], list[T]]) -> list[T]:
    """Returns what `ask` finds, or nothing if this query fails while the service answers a plain one.

    Only a service that is down raises `RunError`. Otherwise a query that breaks it would be a way out of a loss.
    """
    with waiting():
        try:
            return ask(query)
        except RunError:
            if not ask(CONTROL):
                raise
        with suppress(RunError):  # The service may only just have come back.
            return ask(query)
    return []


def _retried(request: urllib.request.Request, read: Callable[[Any], T], listed: str) -> T:
    """Sends a request with retries, and returns what `read` makes of the JSON, whose results are under `listed`."""
    for attempt in range(1, TRIES + 1):
        wait = attempt
        try:
            with urllib.request.urlopen(request, timeout=SECONDS) as response:
                return read(json.load(response))
        except urllib.error.HTTPError as error:
            error.close()
            cause = f"HTTP {error.code}"
            after = error.headers.get("Retry-After", "")
            wait = min(int(after), LONGEST_WAIT) if after.isdecimal() else wait
            if error.code < 500 and error.code not in (408, 429):
                break
        except (OSError, HTTPException) as error:
            cause = str(error)
        except (ValueError, LookupError, TypeError, AttributeError):
            cause = f'its reply is not JSON with a list of "{listed}" results'
        if attempt < TRIES:
            time.sleep(wait)
    raise RunError(f"The service at env.search_url failed: {cause}.")


def _hits(reply: Any) -> list[Hit]:
    box = reply.get("answerBox") or {}
    results = [box | {"snippet": box.get("answer") or box.get("snippet")}, *reply["organic"]]
    return [(str(result.get("title", "")), str(result["snippet"])) for result in results if result.get("snippet")]
