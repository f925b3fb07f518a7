"""Implements the `fetch` tool, which turns a URL into what the policy is shown of the page."""

import asyncio
import shutil
from dataclasses import replace

from yarl import URL

from counterturn.envs.benchmarks.research.options import FetchOptions
from counterturn.envs.benchmarks.research.pages import Allowance, Page, Resource, Source, Unreadable
from counterturn.envs.benchmarks.research.text import decoded, parse
from counterturn.envs.benchmarks.research.web.background import Background
from counterturn.envs.benchmarks.research.web.cache import Cache
from counterturn.envs.benchmarks.research.web.slices import slices
from counterturn.envs.benchmarks.research.web.visit import Visit
from counterturn.envs.core.waiting import waiting

HTML = ("text/html", "application/xhtml+xml")
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml")
LONGEST_TITLE = 200


class Reader:
    """Downloads pages from a `Source`, turns them into text or snapshots, and caches the results."""

    def __init__(self, source: Source, options: FetchOptions) -> None:
        self._source = source
        self._options = options
        self._cache = Cache(options.cache_folder(), options.retry_seconds, options.cache_bytes)
        self._background: Background | None = None

    def fetch(self, url: URL) -> Page:
        """Returns the page at `url`, from the cache if it is there. An unreadable page comes back with `failed` set."""
        page = Page(**self._cache.get(self._key(str(url)), lambda: vars(self._read(url))))
        if page.url == str(url):
            return page
        # All addresses that lead to one page give whichever copy of it came first.
        first = Page(**self._cache.get(self._key(page.url), lambda: vars(page)))
        return page if first.failed else first

    def close(self) -> None:
        """Releases the shared background thread, if this reader has used it."""
        if self._background:
            self._background.leave()
            self._background = None

    def _key(self, url: str) -> str:
        return f"fetch {self._source.identity} {self._options.appearance()} {url}"

    def _joined(self) -> Background:
        options = self._options
        settings = (shutil.which(options.chromium) or options.chromium, options.chromium_sandbox, options.renders)
        self._background = self._background or Background.join(settings)
        return self._background

    def _read(self, url: URL) -> Page:
        options = self._options
        allowance = Allowance(self._options.page_bytes)
        try:
            download = asyncio.wait_for(self._source.get(url, allowance), options.page_seconds)
            return self._shown(self._joined().run(download), allowance)
        except TimeoutError:
            cause = f"It did not load within {options.page_seconds:g} seconds."
        except Unreadable as error:
            cause = str(error)
        return Page(str(url), cause, failed=True, provisional=True)

    def _shown(self, resource: Resource, allowance: Allowance) -> Page:
        kind = resource.content_type.partition(";")[0].strip().lower()
        snapshots = self._options.mode == "snapshot"
        if kind == "application/pdf" or resource.body.startswith(b"%PDF-"):
            raise Unreadable("It is a PDF file, which fetch cannot show.")
        if kind in PICTURES and snapshots:
            return self._snapshot(resource, "", allowance)
        if not (kind in HTML or kind.startswith("text/") or kind in ("application/json", "application/xml")):
            raise Unreadable(f"It is a file of type {kind[:50]}, which fetch cannot show.")
        text = decoded(resource)
        document = parse(text) if kind in HTML else None
        title = document.title[:LONGEST_TITLE] if document else ""
        if snapshots:
            content_type = f"{'text/html' if document else 'text/plain'}; charset=utf-8"
            return self._snapshot(replace(resource, content_type=content_type, body=text.encode()), title, allowance)
        text = document.text if document else text.strip()
        limit = self._options.max_characters
        cut = f"\n(These are the first {limit:,} of the page's {len(text):,} characters.)" * (len(text) > limit)
        return Page(resource.url, f"{_heading(resource, title)}\n{text[:limit] or '(The page has no text.)'}{cut}")

    def _snapshot(self, resource: Resource, title: str, allowance: Allowance) -> Page:
        options = self._options
        background = self._joined()
        visit = Visit(resource, self._source, allowance, options.width, options.max_height, options.page_seconds)
        with waiting():  # The page's own time is limited, and the rest is spent in the browser's queue.
            shot = background.run(background.browser.screenshot(visit))
        lines = [_heading(resource, title)]
        if shot.height > options.max_height:
            lines.append(f"The page is {shot.height:,} pixels high. Only the top {options.max_height:,} are shown.")
        if shot.width > options.width:
            lines.append(f"The page is {shot.width:,} pixels wide. Only the left {options.width:,} are shown.")
        if shot.incomplete:
            lines.append("Some parts of the page were unavailable, too slow or too large, and are missing.")
        images = slices(shot.png, options.slice_height, options.overlap, options.scale)
        return Page(resource.url, "\n".join(lines), images, provisional=shot.incomplete)


def _heading(resource: Resource, title: str) -> str:
    return f"Page: {title} ({resource.url})" if title else f"Page: {resource.url}"
