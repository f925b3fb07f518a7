"""Renders one page in the browser, and answers each of the page's requests from a `Source`."""

import asyncio
import base64
import math
from contextlib import suppress
from dataclasses import dataclass

from playwright.async_api import BrowserContext, Error, Route

from counterturn.envs.benchmarks.research.pages import Allowance, Resource, Source, Unavailable, Unreadable, parse_url

QUIET_SECONDS, SCRIPTED_QUIET_SECONDS = 0.1, 0.5
"""A loaded page is complete once it requests nothing for this long, or for the longer time if its scripts fetch data.
"""
NO_WEBRTC = "delete window.RTCPeerConnection; delete window.webkitRTCPeerConnection"
"""Removes WebRTC. The browser's flags block its packets, but it would still look for a route to a public address."""
MOST_PARTS = 500
PARTS_AT_ONCE = 16


@dataclass(frozen=True)
class Screenshot:
    """Holds a page's image, and the size of the whole page, which may be more than the image shows."""

    png: bytes
    width: int
    height: int
    """The whole page is this many pixels high."""
    incomplete: bool
    """If true, a part was unavailable, or was dropped because of the limit on time or size."""


@dataclass
class Visit:
    """Describes one rendering of a downloaded document.

    Its parts come from `source`, and are charged to `allowance`.
    """

    document: Resource
    source: Source
    allowance: Allowance
    width: int
    max_height: int
    seconds: float
    """Limits the rendering time. Parts must load in the first half, so that one that hangs does not cost the page."""

    async def screenshot(self, context: BrowserContext) -> Screenshot:
        """Loads the document in `context`, waits until it stops making requests, and returns its screenshot."""
        clock = asyncio.get_running_loop()
        self._closing_time = clock.time() + self.seconds / 2
        self._slots = asyncio.Semaphore(PARTS_AT_ONCE)
        self._asked = 0
        self._incomplete = False
        self._quiet = QUIET_SECONDS
        self._downloads: set[asyncio.Task[Resource | None]] = set()
        await context.route("**/*", self._answer)
        await context.add_init_script(NO_WEBRTC)
        page = await context.new_page()
        try:
            await page.goto(self.document.url, timeout=0, wait_until="commit")
            with suppress(TimeoutError):  # It never loads if a script tried to leave for an address that is refused.
                async with asyncio.timeout_at(self._closing_time + self.seconds / 10):
                    await page.wait_for_load_state(timeout=0)
            seen = 0
            while (self._downloads or seen != self._asked) and clock.time() < self._closing_time:
                seen = self._asked
                await asyncio.sleep(self._quiet)
            session = await context.new_cdp_session(page)
            size = (await session.send("Page.getLayoutMetrics"))["cssContentSize"]
            width, height = math.ceil(size["width"]), math.ceil(size["height"])
            clip = {"x": 0, "y": 0, "width": self.width, "height": min(height, self.max_height), "scale": 1}
            options = {"clip": clip, "captureBeyondViewport": True, "optimizeForSpeed": True}
            png = base64.b64decode((await session.send("Page.captureScreenshot", options))["data"])
            return Screenshot(png, width, height, self._incomplete or bool(self._downloads))
        finally:
            self._closing_time = 0
            for download in self._downloads:
                download.cancel()

    async def _answer(self, route: Route) -> None:
        """Answers a request of the page from `source`, or aborts it.

        No request goes to the network from the browser. None is answered with a redirect, which the browser would
        follow itself.
        """
        self._asked += 1
        resource = None
        request = route.request
        if request.resource_type in ("fetch", "xhr"):
            self._quiet = SCRIPTED_QUIET_SECONDS
        if self._asked == 1:
            resource = self.document
        elif request.method == "GET" and request.resource_type != "media":
            self._downloads.add(download := asyncio.create_task(self._part(request.url)))
            await asyncio.wait([download])
            self._downloads.discard(download)
            resource = None if download.cancelled() else download.result()
        with suppress(Error):  # The page is closed.
            if resource:
                await route.fulfill(body=resource.body, content_type=resource.content_type)
            else:
                await route.abort("aborted")  # With another code, a refused navigation would show an error page.

    async def _part(self, url: str) -> Resource | None:
        try:
            if self._asked > MOST_PARTS or asyncio.get_running_loop().time() > self._closing_time:
                raise TimeoutError
            async with asyncio.timeout_at(self._closing_time), self._slots:
                return await self.source.get(parse_url(url), self.allowance)
        except (Unreadable, OSError) as error:
            too_large = self.allowance.used > self.allowance.limit
            self._incomplete |= too_large or isinstance(error, TimeoutError | Unavailable)
            return None
