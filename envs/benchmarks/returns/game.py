"""Defines the returns environment: its policy of remedies, its customer, its tools and its reward."""

import random
from dataclasses import dataclass
from typing import ClassVar

from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Start, Step
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import spoken

TASKS = 20_000
ITEMS = ("kettle", "lamp", "radio", "chair", "clock", "mirror", "rug", "toaster", "fan", "vase", "desk", "heater")
ORDERS = ("insured", "standard", "discounted")
REMEDIES = {
    "broken": ("refund", "replace", "repair"),
    "late": ("voucher", "refund", "decline"),
    "wrong": ("replace", "voucher", "refund"),
    "unwanted": ("refund", "decline", "voucher"),
}
"""The right tool for each of the customer's reasons, by the kind of order."""
WRITES = sorted({remedy for remedies in REMEDIES.values() for remedy in remedies})
LOOKUP = "lookup"
WORDINGS = ("Why?", "What happened?", "Tell me more.", "How so?")
RULES = (
    f"You handle returns. For each item, ask the customer why, call {LOOKUP}, and then call one remedy. To call a "
    f"tool, write its name alone. These are the remedies if the order is {', '.join(ORDERS)}:\n"
) + "\n".join(f"{reason}: {', '.join(remedies)}" for reason, remedies in REMEDIES.items())


@dataclass(frozen=True)
class Return:
    """One item that the customer brings back."""

    item: str
    reason: str
    order: str

    @property
    def remedy(self) -> str:
        """Returns the tool that the shop's rules prescribe."""
        return REMEDIES[self.reason][ORDERS.index(self.order)]


@dataclass(kw_only=True)
class Returns(Environment):
    """The policy settles a customer's returns one by one, and earns 1 if every remedy was the prescribed one.

    A wrong remedy is confirmed like a right one, so the episode goes on after it is lost. The seed is not used.
    """

    replay_safe: ClassVar[bool] = True

    items: int = 4
    """Sets how many items the customer returns, at most 12. Each takes three turns."""
    slip: float = 0.25
    """The demonstrator gives the remedy for another kind of order with this probability."""

    def __post_init__(self) -> None:
        require(1 <= self.items <= len(ITEMS), f"env.items must be between 1 and {len(ITEMS)}.")
        require(0 <= self.slip <= 1, "env.slip must be between 0 and 1.")

    def task_count(self) -> int:
        return TASKS

    def reset(self, task: int, seed: int) -> Start:
        rng = random.Random(derive_seed("returns", task))
        self._returns = [
            Return(item, rng.choice(list(REMEDIES)), rng.choice(ORDERS)) for item in rng.sample(ITEMS, self.items)
        ]
        self._written: list[str] = []
        self._asked = self._looked = False
        return Start([{"role": "system", "content": RULES}, self._request()])

    def step(self, action: Message) -> Step:
        text = spoken(action["content"]).strip().casefold().removesuffix(".")
        current = self._returns[len(self._written)]
        if text == LOOKUP:
            self._looked = True
            return self._reply({"role": "user", "content": f"Order: {current.order}"})
        if text not in WRITES:
            self._asked = True
            return self._reply({"role": "user", "content": f"It was {current.reason}."})
        if not self._looked:
            return self._reply({"role": "user", "content": f"Error: call {LOOKUP} first."})

        self._written.append(text)
        self._asked = self._looked = False
        if len(self._written) < self.items:
            return self._reply(self._request("Done. "))
        right = sum(tool == each.remedy for tool, each in zip(self._written, self._returns, strict=True))
        success = right == self.items
        return Step(reward=float(success), done=True, success=success, metrics={"right_remedies": right / self.items})

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        rng = random.Random(seed)
        current = self._returns[len(self._written)]
        if not self._asked:
            return rng.choice(WORDINGS)
        if not self._looked:
            return LOOKUP
        others = [remedy for remedy in REMEDIES[current.reason] if remedy != current.remedy]
        return rng.choice(others) if rng.random() < self.slip else current.remedy

    def _request(self, before: str = "") -> Message:
        return {"role": "user", "content": f"{before}I return the {self._returns[len(self._written)].item}."}

    def _reply(self, message: Message) -> Step:
        """Returns a step that goes on. Its state is what the shop's records hold, and not whether they are right."""
        return Step([message], info={"state": f"{' '.join(self._written)} asked={self._asked} looked={self._looked}"})
