"""What the tools pass about: a search result, a downloaded file, and a page as the policy is shown it."""

from dataclasses import dataclass, field
from typing import Protocol

from yarl import URL

LONGEST_URL = 2000


@dataclass(frozen=True)
class Hit:
    url: str
    title: str
    snippet: str


@dataclass(frozen=True)
class Resource:
    url: str
    """Where the redirects led."""
    content_type: str
    body: bytes


@dataclass(frozen=True)
class Page:
    url: str
    text: str
    images: list[bytes] = field(default_factory=list)
    failed: bool = False
    """Then `text` says why, and the page is no evidence."""
    provisional: bool = False
    """Another try may give more."""


class Unreadable(Exception):
    """The address or the page is at fault, and not our tools. The policy is shown the message."""


class Unavailable(Unreadable):
    """The server has it, or may have, but cannot give it just now."""


@dataclass
class Allowance:
    """What one page may download, with all its parts."""

    limit: int
    used: int = 0

    def spend(self, size: int) -> None:
        self.used += size
        if self.used > self.limit:
            raise Unreadable(f"It is larger than the limit of {self.limit / 1e6:g} MB.")


class Source(Protocol):
    """Where pages and their parts come from."""

    identity: str
    """It changes whenever an address may mean something else."""

    async def get(self, url: URL, allowance: Allowance) -> Resource: ...


def parse_url(text: str, base: URL | None = None) -> URL:
    """An http or https address in one spelling, without its fragment."""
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
