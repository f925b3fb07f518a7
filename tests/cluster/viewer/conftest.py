"""One browser for each module, and a way to open a run in it."""

import contextlib
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from counterturn.envs.benchmarks.research.web.browser import FLAGS

from support.commands import here
from support.research import require_chromium
from support.viewing import viewing

PATIENCE = 180_000
"""In milliseconds. A trainer may have to take a step and end within it, on a loaded machine."""
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    """A module that trains in this process must do so first, since Playwright's event loop then holds this thread."""
    require_chromium()
    rules, *others = FLAGS
    with sync_playwright() as playwright:
        flags = [f"{rules}, EXCLUDE 127.0.0.1", *others]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags, timeout=PATIENCE)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(has_touch=True)


@pytest.fixture
def show(tab, tmp_path):
    """Opens a run. No script of the page may fail, and it may break no rule of its policy."""
    tab.set_viewport_size({"width": 1280, "height": 768})
    tab.set_default_timeout(PATIENCE)
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: faults.extend(re.findall(".*(?:Security Policy|Trusted).*", message.text)),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    with contextlib.ExitStack() as stack:

        def opened(run, view="", exported=False, options=()):
            if exported:
                here("view", run.path, "--export", file := tmp_path / "run.html", "--json", *options).json()
            tab.goto(f"{file.as_uri() if exported else stack.enter_context(viewing(run))}#{view}")
            return tab

        yield opened
        tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
