"""Holds the sites' URLs that the recipe names, and confines the browser to them."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from counterturn.envs.core.errors import require
from counterturn.envs.toolkit.credentials import require_plain_url

NAMES = ("shopping", "shopping_admin", "reddit", "gitlab", "wikipedia", "map")
PLAIN = re.compile(r"https?://[a-z0-9._-]+(:\d+)?(/[\w.~%:/-]*)?", re.ASCII)
"""Only such URLs are accepted.

They go into Chromium's rules, where commas and stars are syntax, and into the tasks' JSON.
"""
NO_OTHER_WAY = ("--no-proxy-server", "--disable-quic", "--webrtc-ip-handling-policy=disable_non_proxied_udp")
"""These flags close the ways around the host resolver's rules: proxies and WebRTC do not ask the resolver."""
DEFAULT_PORT = re.compile(r"^(http://[^/]+):80(?=/|\Z)|^(https://[^/]+):443(?=/|\Z)")


def as_chromium_writes(url: str) -> str:
    """Returns a URL without its default port or final slash.

    BrowserGym compares URLs as text, and would otherwise take each page for another site's.
    """
    return DEFAULT_PORT.sub(r"\1\2", url.rstrip("/"))


@dataclass(frozen=True)
class Sites:
    """Holds the validated URLs that the browser may reach."""

    urls: dict[str, str]
    """Maps the name of each site that the recipe gives to its URL."""
    assets: tuple[str, ...] = ()
    """Lists servers from which pages may load parts, but to which the policy may not go."""

    def __post_init__(self) -> None:
        for name, url in (*self.urls.items(), *(("assets", asset) for asset in self.assets)):
            require_plain_url(f"env.{name}", url)
            require(PLAIN.fullmatch(url), f"env.{name} must be a plain address, with a lower-case name or IPv4 host.")

    def holds(self, url: str) -> bool:
        """Returns whether a URL is on one of the sites.

        It compares the start of the text, since Python and Chromium find different hosts in some malformed URLs.
        """
        return any(re.match(rf"{re.escape(origin(site))}([/?#]|\Z)", url) for site in self.urls.values())

    def portable(self, url: str) -> str:
        """Returns a URL with the site's name in place of its address, which is the same for each copy of the sites."""
        for name, site in sorted(self.urls.items(), key=lambda item: -len(item[1])):
            if re.match(rf"{re.escape(site)}([/?#]|\Z)", url):
                return f"{name}:{url.removeprefix(site).partition('#')[0] or '/'}"
        return url

    def chromium_flags(self) -> list[str]:
        """Returns flags under which no other host or port resolves.

        Unlike Playwright's routes, they also hold for redirects and sockets.
        """
        places = sorted({_place(url) for url in (*self.urls.values(), *self.assets)})
        rules = ", ".join([*(f"MAP {place} {place}" for place in places), "MAP * ^NOTFOUND"])
        return [f"--host-resolver-rules={rules}", *NO_OTHER_WAY]


def origin(url: str) -> str:
    """Returns a URL's scheme, host and port."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def _place(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.hostname}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
