"""Generates a small site about made-up islands and ferries. Each question needs two pages, and a table or a chart."""

import random
from html import escape

from counterturn.envs.benchmarks.research.corpus import url_of
from counterturn.envs.benchmarks.research.questions import QuestionSet, ResearchQuestion

ISLANDS = 40
SEASONS = ("spring", "summer", "autumn", "winter")
ONSETS = ("Bar", "Cal", "Dun", "Fen", "Gal", "Hol", "Kir", "Lom", "Mor", "Nes", "Orm", "Pel", "Ros", "Tal", "Vin")
STYLE = (
    "body{font:20px sans-serif;margin:24px}table{border-collapse:collapse}"
    "th,td{border:1px solid #888;padding:6px 18px;text-align:left}figure{margin:0}"
)


def page(title: str, body: str, description: str = "") -> bytes:
    """Returns a whole HTML page in UTF-8. `body` is HTML, and the other arguments are plain text."""
    return (
        f'<!DOCTYPE html><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta name="description" content="{escape(description)}"><style>{STYLE}</style>'
        f"<h1>{escape(title)}</h1>{body}"
    ).encode(errors="replace")


def generate() -> QuestionSet:
    """Returns the generated questions with their site, which are the same on every call."""
    draw = random.Random(0)
    site = {}
    questions = []
    islands, ferries, captains = (
        draw.sample([onset + ending for onset in ONSETS for ending in endings], ISLANDS)
        for endings in (("ay", "holm", "sey"), ("ina", "etta", "ora"), ("ton", "wick", "ley"))
    )
    for island, ferry, captain in zip(islands, ferries, captains, strict=True):
        visitors = dict(zip(SEASONS, draw.sample(range(100, 900, 50), len(SEASONS)), strict=True))
        facts = {"Captain": captain, "Built": str(draw.randrange(1950, 2020)), "Home island": island}
        rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in facts.items())
        land, ship = f"{island.lower()}.html", f"{ferry.lower()}.html"
        site[land] = page(island, f"<p>Its ferry is the {ferry}.</p>{_chart(visitors)}", "An island.")
        site[ship] = page(ferry, f"<table>{rows}</table>", "A ferry.")
        outward = {url_of(land): island, url_of(ship): ferry}
        homeward = {url_of(ship): ferry, url_of(land): island}
        busiest = max(visitors, key=visitors.__getitem__)
        questions += [
            ResearchQuestion(f"Who is the captain of the ferry of {island}?", captain, outward, island),
            ResearchQuestion(f"In which year was the ferry of {island} built?", facts["Built"], outward, island),
            ResearchQuestion(
                f"In which season has the home island of the {ferry} most visitors?", busiest, homeward, island
            ),
        ]
    return QuestionSet("the generated site", questions, site)


def _chart(visitors: dict[str, int]) -> str:
    bars = "".join(
        f'<text x="0" y="{36 * row + 22}">{season}</text>'
        f'<rect x="90" y="{36 * row}" width="{count // 2}" height="28" fill="#37a"/>'
        f'<text x="{100 + count // 2}" y="{36 * row + 22}">{count}</text>'
        for row, (season, count) in enumerate(visitors.items())
    )
    return f'<figure><figcaption>Visitors</figcaption><svg width="620" height="144">{bars}</svg></figure>'
