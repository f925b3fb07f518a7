"""Defines the data that the tools exchange: search results, downloaded files, and pages as the policy sees them."""

from dataclasses import dataclass, field
from typing import Protocol

from yarl import URL

LONGEST_URL = 2000


@dataclass(frozen=True)
class Hit:
    """Describes one search result."""

    url: str
    title: str
    snippet: str


@dataclass(frozen=True)
class Resource:
    """Holds one downloaded file."""

    url: str
    """This is the final URL, after any redirects."""
    content_type: str
    body: bytes


@dataclass(frozen=True)
class Page:
    """Holds a fetched page as the policy is shown it, in the form in which it is cached."""

    url: str
    text: str
    images: list[bytes] = field(default_factory=list)
    failed: bool = False
    """If true, `text` gives the reason, and the page does not count as evidence."""
    provisional: bool = False
    """If true, another try may give more, so the cache keeps the page only for `env.retry_seconds`."""


class Unreadable(Exception):
    """Signals that the URL or the page is at fault, and not our tools. The policy is shown the message."""


class Unavailable(Unreadable):
    """Signals that the server may have the file, but cannot deliver it just now."""


@dataclass
class Allowance:
    """Counts the bytes that one page downloads, with all its parts, against a limit."""

    limit: int
    used: int = 0

    def spend(self, size: int) -> None:
        """Counts `size` more bytes, and raises `Unreadable` once the limit is exceeded."""
        self.used += size
        if self.used > self.limit:
            raise Unreadable(f"It is larger than the limit of {self.limit / 1e6:g} MB.")


class Source(Protocol):
    """Supplies pages and their parts, from a local corpus or from the web."""

    identity: str
    """This part of the cache key changes whenever a URL may have come to mean something else."""

    async def get(self, url: URL, allowance: Allowance) -> Resource:
        """Returns the file at `url` and charges its size to `allowance`, or raises `Unreadable`."""


def parse_url(text: str, base: URL | None = None) -> URL:
    """Returns an http or https URL in canonical form and without its fragment, or raises `Unreadable`."""
    try:
        url = (base.join(URL(text)) if base else URL(text)).with_fragment(None)
        if url.scheme not in ("http", "https"):
            raise Unreadable("Only addresses that start with http:// or https:// can be fetched.")
        if "@" in url.raw_authority:
            raise Unreadable("An address with a user name or a password is not fetched.")
        if not (url.host and url.port and str(url).isprintable()) or len(str(url)) > LONGEST_URL:
            raise ValueError
        # Parsed once more, since yarl takes some hosts in brackets that it cannot read back.
        return URL(str(url.with_path("/", keep_query=True) if url.raw_path == "/" else url))
    except (ValueError, IndexError):
        raise Unreadable("It is not a valid address.") from None
