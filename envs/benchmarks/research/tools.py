"""`search` and `fetch` on the back end that the recipe names, with the evidence that each call obtains."""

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
    text: str
    evidence: list[str] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)


class Tools:
    def __init__(self, searcher: Corpus | WebSearch, source: Source, options: FetchOptions) -> None:
        self._searcher, self._reader = searcher, Reader(source, options)
        self._base = ORIGIN if isinstance(source, Corpus) else None

    def search(self, query: str, count: int) -> Result:
        # A service refuses an empty query, and the policy could fail its episode with one.
        words = [word for word in query.split() if not says_nothing(word)]
        hits = self._searcher.find(" ".join(words), count) if words else []
        lines = [f"{rank}. {hit.title} ({hit.url})\n{hit.snippet}".strip() for rank, hit in enumerate(hits, 1)]
        return Result("\n".join(lines) or "The search found nothing.", [f"search:{hit.url}" for hit in hits])

    def fetch(self, address: str) -> Result:
        try:
            page = self._reader.fetch(parse_url(address.strip("<>\"' "), self._base))
            if page.failed:
                raise Unreadable(page.text)
        except Unreadable as error:
            return Result(f"The page could not be read. {error}")
        return Result(page.text, [f"fetch:{page.url}"], page.images)

    def close(self) -> None:
        self._reader.close()


def local_tools(corpus: Corpus, options: FetchOptions) -> Tools:
    return Tools(corpus, corpus, options)


def web_tools(kind: Kind, url: str, key: str, allowed: Sequence[str], options: FetchOptions) -> Tools:
    cache = Cache(options.cache_folder(), options.retry_seconds, options.cache_bytes)
    return Tools(WebSearch(kind, Service(url, key), cache), Web(allowed), options)
