"""Generates requests about a depot, each of which needs two or three of its three functions in turn."""

import json
import random
from collections.abc import Iterator
from itertools import product
from typing import Any

from counterturn.envs.benchmarks.toolbench.tasks import Request, Response, Task, schema

ORDERS = 80
TOWNS = ["".join(parts) for parts in product(("Ash", "Elm", "Fern", "Oak", "Reed"), ("by", "ford", "mere", "wick"))]
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
FUNCTIONS = {
    name: schema(name, description, {key: {"type": "string"}}, [key])
    for name, description, key in (
        ("order_for_depot", "An order's parcel and price.", "order"),
        ("parcel_for_depot", "Where a parcel is, and its van.", "parcel"),
        ("van_for_depot", "When a van arrives, and its load.", "van"),
    )
}
QUESTIONS = (
    ("In which town is the parcel of order {order}?", 2, "It is in {town}."),
    ("On which day does the van with order {order} arrive?", 3, "It arrives on {day}."),
)
"""Each entry is a question, the number of calls that it takes, and its answer."""


def generate() -> Iterator[Task]:
    """Yields the generated tasks with their recordings, which are the same on every call."""
    draw = random.Random(0)
    numbers = [draw.sample(range(100, 1000), ORDERS) for _ in FUNCTIONS]
    for index, (first, second, third) in enumerate(zip(*numbers, strict=True)):
        order, parcel, van = f"R{first}", f"P{second}", f"V{third}"
        town = draw.choice(TOWNS)
        day = draw.choice(DAYS)
        chain: list[tuple[Request, dict[str, Any]]] = [
            (Request("order_for_depot", {"order": order}), {"parcel": parcel, "price": draw.randrange(10, 99)}),
            (Request("parcel_for_depot", {"parcel": parcel}), {"town": town, "van": van}),
            (Request("van_for_depot", {"van": van}), {"day": day, "load": draw.randrange(10, 99)}),
        ]
        question, calls, answer = QUESTIONS[index % len(QUESTIONS)]
        yield Task(
            question.format(order=order),
            FUNCTIONS,
            {request.id: Response(json.dumps(body)) for request, body in chain},
            [request for request, _ in chain[:calls]],
            answer.format(town=town, day=day),
        )
