"""A shop's support desk. Put your own tools and your own check in its place."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from counterturn.envs.support import Support


@dataclass
class Shop(Support):
    """The policy serves a simulated customer, with tools to look up and refund orders."""

    replay_safe = True  # These tools change nothing outside. Remove this line once yours do.

    def begin(self, scenario: dict[str, Any]) -> None:
        """Creates the orders anew, so that each episode has a shop of its own."""
        self.orders = {number: {"days_ago": number % 50, "refunded": False} for number in range(100, 200)}

    def tools(self) -> list[Callable[..., Any]]:
        """Returns the functions that the policy may call. It sees their signatures and docstrings."""
        return [self.look_up, self.refund]

    def look_up(self, order: int) -> dict[str, int]:
        """Says how many days ago an order was delivered.

        Args:
            order: The order's number.
        """
        return self.orders[order]  # A KeyError or ValueError goes to the policy as an error message.

    def refund(self, order: int) -> str:
        """Pays an order back.

        Args:
            order: The order's number.
        """
        if self.orders[order]["refunded"]:
            raise ValueError("This order has already been refunded.")
        self.orders[order]["refunded"] = True
        return "Refunded."

    def check(self, scenario: dict[str, Any]) -> float:
        """Returns 1 if exactly the orders that were due a refund got one, and otherwise 0.

        Doing nothing passes where no refund is due. A rubric can also ask that the customer was told why.
        """
        due = re.findall(r"\d[\d.]*", str(scenario["refunds"]))  # JSON gives a list, and a CSV cell gives text.
        refunded = {number for number, order in self.orders.items() if order["refunded"]}
        return float(refunded == set(map(float, due)))
