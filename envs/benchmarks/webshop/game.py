"""Defines the WebShop environment: an instruction, then one search or click a turn, until a purchase."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from counterturn.envs.benchmarks.webshop.demonstrator import next_command
from counterturn.envs.benchmarks.webshop.pages import Place, label, render
from counterturn.envs.benchmarks.webshop.reward import score
from counterturn.envs.benchmarks.webshop.shop import open_shop
from counterturn.envs.benchmarks.webshop.sources import Kind
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.toolkit.commands import HOW_TO_ANSWER, as_reply, command_of

RULES = (
    "Buy the product that fits the request. The commands are search[WORDS], on any page, and click[BUTTON], for a "
    f"button in brackets. Click a product, then its options, then buy now. {HOW_TO_ANSWER}"
)
COMMAND = re.compile(r"(search|click) ?\[(.*)\]\.?")
NO_COMMAND = "Write search[WORDS] or click[BUTTON]."
NO_BUTTON = "This page has no such button."

FEWEST_FOR_OFFICIAL = 3000
"""The official split is used from this many tasks on. It sets 1,500 aside, which should not be most of them."""
HOLDOUT = 0.1


@dataclass(kw_only=True)
class WebShop(Environment):
    """A purchase ends the episode and earns from 0 to 1. Only 1 is a success. The episode's seed is not used."""

    replay_safe: ClassVar[bool] = True

    data: Path | None = None
    """Names the folder of the official files, or the product file in it. Without it, a catalogue is generated."""
    instructions: Kind | None = None
    """Chooses the kind of instructions, by default `human` if their file is there.

    A synthetic instruction gives one task for each combination of its product's options.
    """
    test_set: Literal["test", "dev"] = "test"
    """Chooses the official set that serves as the test split."""
    holdout: float | None = None
    """Sets the share of products whose tasks form the test split, in place of the official split."""
    train_on_variants: bool = False
    """If true, the official training set is kept whole.

    It then includes synthetic tasks that differ from a test task only in their options.
    """
    page_size: int | None = None
    """Sets the number of results on a page: by default 10, and 3 in the generated catalogue."""
    price_seed: int = 0
    """Seeds the prices within their ranges, and the price limits.

    Runs with different `seed` still face the same tasks.
    """
    partial_reward: bool = True
    """If false, a purchase earns 1 or nothing."""

    def __post_init__(self) -> None:
        require(self.page_size is None or self.page_size >= 1, "env.page_size must be at least 1.")
        require(0 <= (self.holdout or 0) <= 1, "env.holdout must be between 0 and 1.")
        self._page_size = self.page_size or (10 if self.data else 3)
        self._shop = open_shop(self.data, self.instructions)
        self._official = self.holdout is None and self.task_count() >= FEWEST_FOR_OFFICIAL
        require(
            self._official or self.test_set == "test",
            f"env.test_set=dev is part of the official split, which needs no env.holdout and {FEWEST_FOR_OFFICIAL} "
            f"tasks. There are {self.task_count()}.",
        )

    def task_count(self) -> int:
        return len(self._shop.goals)

    def tasks(self, split: Split) -> Sequence[int]:
        goals = self._shop.goals
        if not self._official:
            return goals.by_product(HOLDOUT if self.holdout is None else self.holdout, held_out=split == "test")
        train, test = goals.official("train"), goals.official(self.test_set)
        if split == "test":
            return test
        return train if self.train_on_variants else goals.without_variants(train, test)

    def reset(self, task: int, seed: int) -> Start:
        self._index = self._shop.index()
        self._goal = self._shop.goals.goal(task, self.price_seed)
        self._go(Place())
        request = f"Request: {self._goal.text}"
        return Start([{"role": "system", "content": RULES}, {"role": "user", "content": request}])

    def step(self, action: Message) -> Step:
        notice = self._execute(label(command_of(action)))
        page = self._page
        product = self._page.product
        # The page comes again after a notice, since a window of history may have dropped it.
        observation = [{"role": "user", "content": f"{notice}\n{page.text}" if notice else page.text}]
        # The query is left out: two that lead to the same page lead to the same choice.
        state = derive_seed(page.text, product.asin if product else "", *sorted(map(repr, self._place.chosen.items())))
        info = {"state": f"{state:x}"}
        metrics = {"valid": float(not notice)}
        if not (product and self._place.bought):
            return Step(observation, info=info, metrics=metrics)
        result = score(self._goal, product, self._place.chosen.values(), product.price(self.price_seed))
        success = result.reward == 1
        return Step(
            observation,
            reward=result.reward if self.partial_reward else float(success),
            done=True,
            success=success,
            info={**info, "bought": product.asin, **asdict(result)},
            metrics={**metrics, "purchase_score": result.reward},
        )

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        return as_reply(
            next_command(self._goal, self._index, self._place, self._page, self._page_size, self.price_seed)
        )

    def snapshot(self) -> Any:
        return asdict(self._place)

    def restore(self, snapshot: Any) -> None:
        self._go(Place(**snapshot))

    def _execute(self, command: str) -> str:
        """Carries out a command, and returns the notice of what was wrong with it, or "" if it was valid."""
        match = COMMAND.fullmatch(command)
        if not match or not (argument := match[2].strip()):
            return NO_COMMAND
        place = Place(argument) if match[1] == "search" else self._page.buttons.get(argument)
        if place is None:
            return NO_BUTTON
        self._go(place)
        return ""

    def _go(self, place: Place) -> None:
        self._place = place
        self._page = render(place, self._index.search(place.query or ""), self._page_size)
