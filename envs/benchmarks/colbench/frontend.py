"""Renders pages with a jailed Chromium, and scores a page by its similarity to the reference."""

import functools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs.benchmarks.colbench.similarity import is_blank, require_pillow, similarity
from counterturn.envs.benchmarks.colbench.tasks import Task
from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.protocol import Step
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.files import open_text
from counterturn.envs.jail.run import Jail, JailError
from counterturn.envs.jail.watch import JailLimits
from counterturn.envs.toolkit.chromium import OWN_WINDOW

LIMITS = JailLimits(seconds=30, memory=2**31, output=2**24, scratch=2**28)
FLAGS = (
    "--headless",
    "--no-sandbox",  # Its own sandbox needs namespaces, which the jail forbids.
    "--no-zygote",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    f"--disable-features={OWN_WINDOW},SpareRendererForSitePerProcess",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
    "--window-size=1280,1024",
    "--user-data-dir=profile",
    "--screenshot=page.png",
)
LAUNCHER = ("/usr/bin", "/bin", "/etc/chromium.d/README")
"""Debian starts Chromium from a shell script, which fails if its folder of settings is empty."""
FONTS = ("/usr/share/fonts", "/usr/share/fontconfig", "/etc/fonts", "/var/cache/fontconfig")
PREAMBLE = (
    '<!DOCTYPE html><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:\">"
)
SCRIPT = """
import pathlib, subprocess, sys

def main(request):
    page = pathlib.Path("page.html").resolve()
    page.write_text(request["html"])
    subprocess.run([*request["command"], page.as_uri()], stdout=sys.stderr)
    if (screenshot := pathlib.Path("page.png")).exists():
        sys.stdout.buffer.write(screenshot.read_bytes())
"""
PNG_END = b"IEND\xaeB`\x82"
OPENING = re.compile(r"<(?:html|head|style|body)\b", re.IGNORECASE)
CLOSING = re.compile(r".*</(?:html|body)>", re.IGNORECASE | re.DOTALL)


def page_in(text: str) -> str | None:
    """Extracts an HTML page from a message, or returns None if there is none.

    The page runs from its opening tag to the last closing one, or to the end of the text or code block if it was cut
    off.
    """
    if not (opening := OPENING.search(text)):
        return None
    closed = CLOSING.match(text, opening.start())
    return closed[0] if closed else text[opening.start() :].partition("```")[0]


def fragment_in(text: str) -> str | None:
    """Returns the text from the first tag to the last, or None. It serves answers that leave out <html> and <body>."""
    first, last = text.find("<"), text.rfind(">")
    return text[first : last + 1] if 0 <= first < last else None


@dataclass(frozen=True)
class Browser:
    """Takes screenshots of pages, each with a new Chromium in a jail. `style` is CSS that every page gets."""

    jail: Jail
    program: Path
    style: str

    def screenshot(self, html: str) -> tuple[bytes | None, str | None]:
        """Returns the page's PNG, or None if the page broke the browser, and any limit that was hit."""
        png, limit, _ = self._render(html)
        if not (png or limit):
            self.check()  # The page is to blame only if the browser works without it.
        return png, limit

    def check(self) -> None:
        """Raises `JailError` unless the browser can render an empty page."""
        png, limit, errors = self._render("")
        if not png:
            raise JailError(f"{self.program} cannot render an empty page in the jail: {limit or errors}")

    def score(self, task: Task, html: str | None, enough: float) -> Step:
        """Returns the final step, whose reward is the page's similarity to the reference.

        `enough` or more is a success.
        """
        wanted = reference_screenshot(self, task)
        png, limit = self.screenshot(html) if html else (None, None)
        reward = similarity(png, wanted) if png else 0.0
        return Step(reward=reward, done=True, success=reward >= enough, truncated=bool(limit), info={"limit": limit})

    def _render(self, html: str) -> tuple[bytes | None, str | None, str]:
        request = {"html": f"{PREAMBLE}<style>{self.style}</style>{html}", "command": [str(self.program), *FLAGS]}
        outcome = self.jail.run(SCRIPT, request, LIMITS, [self.program.parent, *map(Path, LAUNCHER + FONTS)])
        whole = outcome.out.endswith(PNG_END) and not outcome.limit
        return outcome.out if whole else None, outcome.limit, outcome.err.decode(errors="replace")[-500:]


@functools.lru_cache(maxsize=256)
def reference_screenshot(browser: Browser, task: Task) -> bytes:
    """Returns the PNG of the task's reference page, or raises `RunError` if that page shows nothing."""
    png, limit = browser.screenshot(task.reference)
    if not png or is_blank(png):
        raise RunError(
            f"{task.where}: the reference page shows nothing{f' within the {limit} limit' if limit else ''}."
        )
    return png


@shared
def find_browser(jail: Jail, name: str, stylesheet: Path | None) -> Browser:
    """Returns a `Browser` for the program `name`, or raises `InputError` if it is missing or cannot run in the jail."""
    require_pillow()
    if not (found := shutil.which(name)):
        raise InputError(f"There is no program {name}. Install it with apt-get install chromium, or set env.chromium.")
    style = ""
    if stylesheet:
        with open_text(stylesheet) as file:
            style = file.read()
    browser = Browser(jail, Path(found).resolve(), style)
    try:
        browser.check()
    except JailError as error:
        raise InputError(str(error)) from None
    return browser
