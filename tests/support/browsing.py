"""Ways to move through the viewer's page in Chromium, and to read it."""

from urllib.parse import urlencode

import pytest

both = pytest.mark.parametrize("exported", [False, True], ids=["served", "exported"])


def go(page, view, **query):
    """Draws a view anew, even if the page has meanwhile given itself this very address."""
    script = "hash => { history.pushState(null, '', hash); dispatchEvent(new HashChangeEvent('hashchange')) }"
    page.evaluate(script, f"#{view}?{urlencode(query)}")


def cells(page, selector):
    page.wait_for_selector(selector)
    return page.eval_on_selector_all(selector, "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def figure(text):
    return float(text.replace("−", "-"))


def figures(page, table):
    """The figure of each name in one of the panel's tables of terms or parts."""
    return {row[0]: figure(row[2]) for row in cells(page, f"{table} tr:not(.sentence)")}


def scroll(page, selector, top):
    """Returns at the next frame, by which the page has heard of it."""
    script = "(box, top) => new Promise(done => { box.scrollTop = top; requestAnimationFrame(() => done()) })"
    page.eval_on_selector(selector, script, top)
