"""Searches the web through a SearXNG or Serper service that the recipe names."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from counterturn.envs.benchmarks.research.pages import Hit, Unreadable, parse_url
from counterturn.envs.benchmarks.research.web.cache import Cache, Entry
from counterturn.envs.core.speech import storable
from counterturn.envs.toolkit.search_service import LONGEST_QUERY, Service, results_of

Kind = Literal["searxng", "serper"]
LONGEST_TITLE = 200
LONGEST_SNIPPET = 400


@dataclass(frozen=True)
class WebSearch:
    """Searches through a service, and caches the results on disk."""

    kind: Kind
    service: Service
    cache: Cache

    def find(self, query: str, count: int) -> list[Hit]:
        """Returns up to `count` results for a query. An empty result is cached only provisionally."""
        query = query[:LONGEST_QUERY]
        key = f"search {self.kind} {self.service.url} {count} {query}"
        return [Hit(**hit) for hit in self.cache.get(key, lambda: self._entry(query, count))["hits"]]

    def _entry(self, query: str, count: int) -> Entry:
        hits = results_of(query, lambda text: self._ask(text, count))
        return {"hits": [vars(hit) for hit in hits[:count]], "provisional": not hits}

    def _ask(self, query: str, count: int) -> list[Hit]:
        if self.kind == "serper":
            return self.service.ask_serper(query, count, _serper)
        return self.service.ask_searxng(query, _searxng)


def _serper(reply: Any) -> list[Hit]:
    return _hits(reply["organic"], "link", "snippet")


def _searxng(reply: Any) -> list[Hit]:
    if not reply["results"] and reply.get("unresponsive_engines"):  # It still answers with HTTP 200.
        raise ConnectionError("it found nothing, and reports engines that do not respond")
    return _hits(reply["results"], "url", "content")


def _hits(results: Any, link: str, snippet: str) -> list[Hit]:
    """Converts a service's results into hits. Each URL comes once, in the spelling that `fetch` gives it."""
    hits: dict[str, Hit] = {}
    for result in results:
        with suppress(Unreadable):
            url = str(parse_url(_line(result.get(link))))
            title = _line(result.get("title"))[:LONGEST_TITLE]
            hits.setdefault(url, Hit(url, title, _line(result.get(snippet))[:LONGEST_SNIPPET]))
    return list(hits.values())


def _line(value: object) -> str:
    return " ".join(storable(str(value or "")).split())
