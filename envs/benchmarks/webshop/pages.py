"""Renders the shop's pages as text, and says where each of their buttons leads."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from counterturn.envs.benchmarks.webshop.products import Product

BUY, HOME, NEXT, BACK = "buy now", "back to search", "next >", "< prev"
TABS = ("description", "features", "reviews")


@dataclass(frozen=True)
class Place:
    """Holds all of an episode's state, as JSON data, so that it can serve as a snapshot."""

    query: str | None = None
    page: int = 0
    item: int | None = None
    """Gives the open product's rank among the query's results, or None if no product is open."""
    chosen: dict[str, str] = field(default_factory=dict)
    tab: str = ""
    bought: bool = False


@dataclass(frozen=True)
class Page:
    """Holds a rendered page: its text, its buttons, and the product that it shows, if any."""

    text: str
    buttons: dict[str, Place]
    """Maps each button's `label` to the state that a click on it leads to."""
    product: Product | None = None


def label(text: str) -> str:
    """Normalises the case and spacing of a button's text or of a command."""
    return " ".join(text.lower().split())


def render(place: Place, results: Sequence[Product], page_size: int) -> Page:
    """Returns the page for a state, given the search results of its query."""
    if place.query is None:
        return Page("Search the shop.", {})
    if place.item is None:
        return _results(place, results, page_size)
    product = results[place.item]
    if place.bought:
        return Page(f"You bought {product.asin}.", {}, product)
    return _tab(place, product) if place.tab else _item(place, product)


def option_labels(product: Product) -> dict[tuple[str, str], str]:
    """Returns the button label of each (name, value) option.

    It is the value, or "name: value" where the value alone would be empty or ambiguous.
    """
    pairs = dict.fromkeys((name, value) for name, values in product.options.items() for value in values)
    uses = Counter(["", BUY, HOME, BACK, *TABS, *(text for _, text in {(name, label(value)) for name, value in pairs})])
    return {(name, value): label(value if uses[label(value)] == 1 else f"{name}: {value}") for name, value in pairs}


def _results(place: Place, results: Sequence[Product], page_size: int) -> Page:
    pages = math.ceil(len(results) / page_size)
    shown = {rank: results[rank] for rank in range(len(results))[place.page * page_size :][:page_size]}
    lines = [f"Page {place.page + 1} of {pages}" if results else "No results."]
    lines += [f"[{product.asin}] {product.title} | {_price(product)}" for product in shown.values()]
    moves = {
        name: replace(place, page=page)
        for name, page in ((BACK, place.page - 1), (NEXT, place.page + 1))
        if 0 <= page < pages
    }
    return _page(lines, moves, {label(product.asin): replace(place, item=rank) for rank, product in shown.items()})


def _item(place: Place, product: Product) -> Page:
    labels = option_labels(product)
    lines = [f"{product.title} | {_price(product)}"]
    for name, values in product.options.items():
        chosen = f" (chosen: {place.chosen[name]})" if name in place.chosen else ""
        lines.append(f"{name}: {_row(list(dict.fromkeys(labels[name, value] for value in values)))}{chosen}")
    moves = {BUY: replace(place, bought=True), **{tab: replace(place, tab=tab) for tab in TABS}}
    moves[BACK] = Place(place.query, place.page)
    choices = {text: replace(place, chosen={**place.chosen, name: value}) for (name, value), text in labels.items()}
    return _page(lines, moves, choices, product)


def _tab(place: Place, product: Product) -> Page:
    # The original loads no reviews either, but has their page.
    texts = {"description": [product.description], "features": product.features, "reviews": ()}[place.tab]
    lines = [text.strip() for text in texts if text.strip()] or [f"No {place.tab}."]
    return _page(lines, {BACK: replace(place, tab="")}, {}, product)


def _page(lines: list[str], moves: dict[str, Place], inline: dict[str, Place], product: Product | None = None) -> Page:
    """Adds the row of buttons for `moves` below `lines`. `inline` has the buttons that `lines` already show."""
    moves = {**moves, HOME: Place()}
    return Page("\n".join([*lines, _row(list(moves))]), inline | moves, product)


def _row(labels: list[str]) -> str:
    return " ".join(f"[{text}]" for text in labels)


def _price(product: Product) -> str:
    return " to ".join(f"${price:.2f}" for price in product.prices)
