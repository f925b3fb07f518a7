"""The addresses that the recipe names, and how the browser is held to them."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from counterturn.envs.core.errors import require
from counterturn.envs.toolkit.credentials import require_plain_url

NAMES = ("shopping", "shopping_admin", "reddit", "gitlab", "wikipedia", "map")
PLAIN = re.compile(r"https?://[a-z0-9._-]+(:\d+)?(/[\w.~%:/-]*)?", re.ASCII)
"""An address goes into Chromium's rules, where a comma or a star has a meaning, and into the tasks' JSON."""
NO_OTHER_WAY = ("--no-proxy-server", "--disable-quic", "--webrtc-ip-handling-policy=disable_non_proxied_udp")
"""Proxies and WebRTC do not ask the resolver."""
DEFAULT_PORT = re.compile(r"^(http://[^/]+):80(?=/|\Z)|^(https://[^/]+):443(?=/|\Z)")


def as_chromium_writes(url: str) -> str:
    """Without the default port. BrowserGym compares texts, and would take each page for another site's."""
    return DEFAULT_PORT.sub(r"\1\2", url.rstrip("/"))


@dataclass(frozen=True)
class Sites:
    urls: dict[str, str]
    """By name, those that are given."""
    assets: tuple[str, ...] = ()
    """Servers from which pages may load parts, and to which the policy may not go."""

    def __post_init__(self) -> None:
        for name, url in (*self.urls.items(), *(("assets", own) for own in self.assets)):
            require_plain_url(f"env.{name}", url)
            require(PLAIN.fullmatch(url), f"env.{name} must be a plain address, with a lower-case name or IPv4 host.")

    def holds(self, url: str) -> bool:
        """By the text's start, since Python and Chromium find different hosts in some malformed addresses."""
        return any(re.match(rf"{re.escape(origin(own))}([/?#]|\Z)", url) for own in self.urls.values())

    def portable(self, url: str) -> str:
        """With the site's name in place of its address, so that it is the same for each copy of the sites."""
        for name, own in sorted(self.urls.items(), key=lambda item: -len(item[1])):
            if re.match(rf"{re.escape(own)}([/?#]|\Z)", url):
                return f"{name}:{url.removeprefix(own).partition('#')[0] or '/'}"
        return url

    def chromium_flags(self) -> list[str]:
        """No other host or port resolves. Unlike Playwright's routes, that also holds for redirects and sockets."""
        places = sorted({_place(own) for own in (*self.urls.values(), *self.assets)})
        rules = ", ".join([*(f"MAP {own} {own}" for own in places), "MAP * ^NOTFOUND"])
        return [f"--host-resolver-rules={rules}", *NO_OTHER_WAY]


def origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def _place(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.hostname}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
