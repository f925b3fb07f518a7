"""Implements `search` and `fetch` on the back end that the recipe names, and reports each call's evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from counterturn.envs.benchmarks.research.corpus import ORIGIN, Corpus
from counterturn.envs.benchmarks.research.options import FetchOptions
from counterturn.envs.benchmarks.research.pages import Source, Unreadable, parse_url
from counterturn.envs.benchmarks.research.web.cache import Cache
from counterturn.envs.benchmarks.research.web.fetch import Web
from counterturn.envs.benchmarks.research.web.reader import Reader
from counterturn.envs.benchmarks.research.web.services import Kind, WebSearch
from counterturn.envs.core.speech import says_nothing
from counterturn.envs.toolkit.search_service import Service


@dataclass(frozen=True)
class Result:
    """Holds a tool's result: the text and images for the policy, and the ids of the evidence obtained."""

    text: str
    evidence: list[str] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)


class Tools:
    """Provides one environment instance's `search` and `fetch`, on a local corpus or on the web."""

    def __init__(self, searcher: Corpus | WebSearch, source: Source, options: FetchOptions) -> None:
        self._searcher = searcher
        self._reader = Reader(source, options)
        self._base = ORIGIN if isinstance(source, Corpus) else None

    def search(self, query: str, count: int) -> Result:
        """Lists up to `count` pages for a query. Each is evidence with the id `search:URL`."""
        # A service refuses an empty query, and the policy could fail its episode with one.
        words = [word for word in query.split() if not says_nothing(word)]
        hits = self._searcher.find(" ".join(words), count) if words else []
        lines = [f"{rank}. {hit.title} ({hit.url})\n{hit.snippet}".strip() for rank, hit in enumerate(hits, 1)]
        return Result("\n".join(lines) or "The search found nothing.", [f"search:{hit.url}" for hit in hits])

    def fetch(self, address: str) -> Result:
        """Shows a page, which is evidence with the id `fetch:URL`, or says why it could not be read."""
        try:
            page = self._reader.fetch(parse_url(address.strip("<>\"' "), self._base))
            if page.failed:
                raise Unreadable(page.text)
        except Unreadable as error:
            return Result(f"The page could not be read. {error}")
        return Result(page.text, [f"fetch:{page.url}"], page.images)

    def close(self) -> None:
        """Releases this instance's use of the shared browser and its thread."""
        self._reader.close()


def local_tools(corpus: Corpus, options: FetchOptions) -> Tools:
    """Returns tools that search and fetch only the corpus."""
    return Tools(corpus, corpus, options)


def web_tools(kind: Kind, url: str, key: str, allowed: Sequence[str], options: FetchOptions) -> Tools:
    """Returns tools that search through a service and fetch from the web, and from the private ranges in `allowed`."""
    cache = Cache(options.cache_folder(), options.retry_seconds, options.cache_bytes)
    return Tools(WebSearch(kind, Service(url, key), cache), Web(allowed), options)
