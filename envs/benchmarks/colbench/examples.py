"""Holds a few built-in tasks, so that both tracks run without a data set."""

from counterturn.envs.benchmarks.colbench.tasks import Task, TaskSet, Track


def _function(purpose: str, signature: str, body: str, *cases: str) -> Task:
    name = signature.partition("(")[0]
    request = f"I need a function that {purpose}. Its signature is: def {signature}"
    reference = f"def {signature}:\n" + "".join(f"    {line}\n" for line in body.splitlines())
    return Task(request, reference, tuple(f"{name}({case})" for case in cases))


def _page(subject: str, style: str, body: str) -> Task:
    head = f"<head><style>body {{ margin: 0; font-family: sans-serif }} {style}</style></head>"
    return Task(f"I need {subject}.", f"<html>{head}<body>{body}</body></html>")


FUNCTIONS = [
    _function(
        "gives the postage for a parcel at my shop",
        "postage(kilograms, express)",
        "price = 4 if kilograms <= 2 else 9\nreturn price * 2 if express else price",
        *("1, False", "2, False", "3, False", "0.5, True", "12, True"),
    ),
    _function(
        "works out the fine for a late library book",
        "fine(days_late)",
        "return min(20, max(0, days_late - 3) * 2)",
        *("0", "3", "4", "9", "13", "60"),
    ),
    _function(
        "makes a login name for a new member of our club",
        "login_name(first, last)",
        "return (first[0] + last[:5]).lower()",
        *("'Ada', 'Okafor'", "'Bo', 'Li'", "'Chiara', 'Benedetti'", "'DEV', 'Rao'"),
    ),
    _function(
        "tells me what to do with the greenhouse's vents",
        "vents(celsius, raining)",
        "if celsius < 18:\n    return 'closed'\nreturn 'half' if raining or celsius < 26 else 'open'",
        *("10, False", "18, False", "25, True", "26, False", "31, True", "35, False"),
    ),
    _function(
        "turns the judges' marks into a diver's score",
        "dive_score(marks)",
        "kept = sorted(marks)[1:-1] if len(marks) > 3 else marks\nreturn sum(kept)",
        *("[7, 8, 9]", "[5, 9, 7, 7]", "[10, 2, 6, 6, 8]", "[4]", "[]"),
    ),
    _function(
        "picks the goods that my bakery must order again",
        "to_order(stock)",
        "return sorted(name for name, left in stock.items() if left < (20 if name == 'flour' else 5))",
        *("{'flour': 19, 'salt': 5}", "{'yeast': 4, 'eggs': 0}", "{'flour': 20, 'milk': 1}", "{'sugar': 9}"),
    ),
    _function(
        "gives the price of a ticket for our ferry",
        "fare(age, bicycle)",
        "if age < 6:\n    return 0\nreturn (3 if age < 16 or age >= 67 else 7) + (2 if bicycle else 0)",
        *("4, True", "6, False", "15, True", "16, False", "40, True", "67, False"),
    ),
    _function(
        "counts a team's points in our quiz league",
        "points(results)",
        "total = 3 * results.count('W') + results.count('D')\nreturn total if 'L' in results else total + 2",
        *("'WWL'", "'DDD'", "'LL'", "'WDLW'", "'W'"),
    ),
]

PAGES = [
    _page(
        "a front page for my bakery",
        "h1 { margin: 0; padding: 90px; background: saddlebrown; color: white } p { margin: 60px; font-size: 32px }",
        "<h1>Crumb and Crust</h1><p>Bread from six in the morning, every day but Monday.</p>",
    ),
    _page(
        "a page for the notes of our hiking club",
        "nav { float: left; width: 260px; height: 100vh; background: darkgreen } h1 { margin: 0 320px; padding: 40px }",
        "<nav></nav><h1>Walks this month</h1>",
    ),
    _page(
        "a page that announces a concert",
        "body { background: black } h1 { margin: 360px 200px; padding: 60px; background: gold; text-align: center }",
        "<h1>Brass at midnight</h1>",
    ),
    _page(
        "a page with the three plans of my gym",
        "main { display: flex; gap: 40px; padding: 120px } h2 { flex: 1; padding: 140px 40px; background: skyblue }",
        "<main><h2>Mornings</h2><h2>Weekends</h2><h2>Any time</h2></main>",
    ),
]

EXAMPLES: dict[Track, TaskSet] = {
    "backend": TaskSet.joined(FUNCTIONS[:-2], FUNCTIONS[-2:]),
    "frontend": TaskSet.joined(PAGES[:-1], PAGES[-1:]),
}
