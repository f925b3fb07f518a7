"""Downloads from the web, through the guard. Nothing else opens a connection for a page."""

from collections.abc import Sequence

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from counterturn.envs.benchmarks.research.pages import Allowance, Resource, Unavailable, Unreadable, parse_url
from counterturn.envs.benchmarks.research.web.guard import Guard

MOST_REDIRECTS = 10
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; Counterturn)", "Accept-Language": "en, *;q=0.5"}


class Web:
    """Downloads from the web, as a `Source`.

    Every connection, including those of redirects, is checked by a `Guard`.
    """

    def __init__(self, allowed: Sequence[str] = (), resolver: AbstractResolver | None = None) -> None:
        self._guard = Guard(allowed, resolver)
        self.identity = f"web {sorted(allowed)}"

    async def get(self, url: URL, allowance: Allowance) -> Resource:
        """Downloads a URL, following redirects, or raises `Unreadable`.

        The caller limits the time. Cookies last for one chain of redirects, which some sites need.
        """
        connector = aiohttp.TCPConnector(resolver=self._guard)
        try:
            async with aiohttp.ClientSession(
                connector=connector, headers=HEADERS, timeout=aiohttp.ClientTimeout()
            ) as session:
                return await self._follow(session, url, allowance)
        except aiohttp.ClientSSLError:
            raise Unreadable("A secure connection to the server could not be made.") from None
        except aiohttp.ClientConnectorDNSError:
            raise Unreadable("Its host name was not found.") from None
        except aiohttp.ClientConnectorError:
            raise Unreadable("The server could not be reached.") from None
        except ValueError:
            raise Unreadable("It is not a valid address.") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            raise Unavailable("The server's reply was broken off or malformed.") from None

    async def _follow(self, session: aiohttp.ClientSession, url: URL, allowance: Allowance) -> Resource:
        for _ in range(MOST_REDIRECTS + 1):
            self._guard.check_literal(url.raw_host or "")
            async with session.get(url, allow_redirects=False) as response:
                if response.status in REDIRECTS and "Location" in response.headers:
                    url = parse_url(response.headers["Location"], url)
                    continue
                if response.status >= 300:
                    fault = Unavailable if response.status >= 500 or response.status in (408, 429) else Unreadable
                    raise fault(f"The server answered with HTTP {response.status}.")
                chunks = []
                async for chunk in response.content.iter_chunked(2**16):  # Counted after decompression.
                    allowance.spend(len(chunk))
                    chunks.append(chunk)
                content_type = response.headers.get("Content-Type", "text/html").encode("ascii", "ignore").decode()
                return Resource(str(url), content_type, b"".join(chunks))
        raise Unreadable(f"It redirects in a loop, or more than {MOST_REDIRECTS} times.")
