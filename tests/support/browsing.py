"""Ways to move through the viewer's page in Chromium, and to read it."""

from urllib.parse import urlencode

import pytest

both = pytest.mark.parametrize("exported", [False, True], ids=["served", "exported"])


def go(page, view, **query):
    """Returns once the view before has gone."""
    script = "hash => new Promise(done => { addEventListener('hashchange', () => done()); location.hash = hash })"
    page.evaluate(script, f"{view}?{urlencode(query)}")


def cells(page, selector):
    page.wait_for_selector(selector)
    return page.eval_on_selector_all(selector, "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def figure(text):
    return float(text.replace("−", "-"))
