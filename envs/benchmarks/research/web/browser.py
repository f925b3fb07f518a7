"""Manages a Chromium that reaches no network by itself."""

import asyncio
import os
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

import psutil
from playwright import async_api

from counterturn.envs.benchmarks.research.pages import Resource, Unreadable
from counterturn.envs.benchmarks.research.web.visit import Screenshot, Visit
from counterturn.envs.core.errors import RunError
from counterturn.envs.toolkit.chromium import OWN_WINDOW

FLAGS = (
    # No host can be reached, not even by its number: what is not handed to a page, such as a WebSocket, fails.
    # With the older spelling, ~NOTFOUND, the resolver still probes the route to a public IPv6 address.
    "--host-resolver-rules=MAP * ^NOTFOUND",
    "--no-proxy-server",
    # WebRTC sends UDP without asking the resolver. The headless shell knows the flag by its second name.
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-quic",
    "--disable-gpu",
    # This takes the place of Playwright's list.
    "--disable-features=HttpsUpgrades,MediaRouter,OptimizationHints,NetworkTimeServiceQuerying,PaintHolding,Translate,"
    f"{OWN_WINDOW},SpareRendererForSitePerProcess",
)
WINDOW_HEIGHT = 720
START_SECONDS = 60
ANSWER_SECONDS = 20


@dataclass(frozen=True)
class _Running:
    """Holds the handles of one started Chromium."""

    playwright: async_api.Playwright
    browser: async_api.Browser
    process: psutil.Process


class Browser:
    """Owns one Chromium, which starts when first needed and again after it has died.

    It renders at most `renders` pages at once. All methods must run on one event loop.
    """

    def __init__(self, program: str, sandbox: bool, renders: int) -> None:
        self._program = program
        self._sandbox = sandbox and os.geteuid() != 0  # As root it cannot have one.
        self._slots = asyncio.Semaphore(renders)
        self._changing = asyncio.Lock()
        self._renders = renders
        self._retrying = asyncio.Lock()
        self._running: _Running | None = None

    async def screenshot(self, visit: Visit) -> Screenshot:
        """Renders a page. If the browser dies, the page is tried again, alone in a new one.

        A page that ends that browser too is `Unreadable`, so that fetching it is no way out of a loss. Only a browser
        that cannot show an empty page raises `RunError`.
        """
        again = replace(visit, allowance=replace(visit.allowance))
        async with self._slots:
            if shot := await self._render(visit):
                return shot
        async with self._retrying, AsyncExitStack() as slots:
            for _ in range(self._renders):
                await slots.enter_async_context(self._slots)
            if shot := await self._render(again):
                return shot
            if await self._render(replace(visit, document=Resource(visit.document.url, "text/html", b"<p>"))):
                raise Unreadable("It makes the browser crash.")
        raise RunError("The browser dies or stops answering, even on an empty page.")

    async def _render(self, visit: Visit) -> Screenshot | None:
        """Returns None if the browser died. A page is to blame for a failure only if the browser still closes it."""
        running = await self._started()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                context = await running.browser.new_context(
                    viewport={"width": visit.width, "height": WINDOW_HEIGHT},
                    accept_downloads=False,
                    service_workers="block",
                    reduced_motion="reduce",
                    locale="en-US",
                    timezone_id="UTC",
                )
            try:
                return await _attempt(visit, context)
            finally:
                async with asyncio.timeout(ANSWER_SECONDS):
                    await context.close()
        except Unreadable:
            if running.browser.is_connected():
                raise
        except Exception:  # Playwright raises a bare one when its driver is gone.
            pass
        await self.stop(running)
        return None

    async def stop(self, running: _Running | None = None) -> None:
        """Kills Chromium. If `running` is given, it does so only if that one has not been replaced already."""
        async with self._changing:
            if running in (None, self._running):
                await self._stop()

    async def _started(self) -> _Running:
        async with self._changing:
            if self._running and not self._running.browser.is_connected():
                await self._stop()
            self._running = self._running or await self._start()
            return self._running

    async def _start(self) -> _Running:
        playwright = await async_api.async_playwright().start()
        try:
            browser = await playwright.chromium.launch(
                executable_path=self._program, args=FLAGS, chromium_sandbox=self._sandbox, timeout=START_SECONDS * 1000
            )
            listing = await (await browser.new_browser_cdp_session()).send("SystemInfo.getProcessInfo")
        except async_api.Error as error:
            await playwright.stop()
            advice = " In a container it may need env.chromium_sandbox=false." * self._sandbox
            raise RunError(f"{self._program} did not start.{advice} {error.message[:500]}") from None
        number = next(process["id"] for process in listing["processInfo"] if process["type"] == "browser")
        return _Running(playwright, browser, psutil.Process(number))

    async def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            with suppress(psutil.Error):  # It has nothing to save, and may be past answering.
                for process in (*running.process.children(recursive=True), running.process):
                    with suppress(psutil.Error):
                        process.kill()
            with suppress(Exception):
                await asyncio.wait_for(running.playwright.stop(), ANSWER_SECONDS)


async def _attempt(visit: Visit, context: async_api.BrowserContext) -> Screenshot:
    """Takes the screenshot within the visit's time limit, and turns a time-out or a browser error into `Unreadable`."""
    try:
        async with asyncio.timeout(visit.seconds):
            return await visit.screenshot(context)
    except TimeoutError:
        raise Unreadable(f"It did not finish loading within {visit.seconds:g} seconds.") from None
    except async_api.Error:
        raise Unreadable("The browser could not display it.") from None
