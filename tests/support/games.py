"""A user's environments and method, loaded by file name."""

import asyncio
from dataclasses import dataclass

import numpy as np

from counterturn.credit import Credit, Method
from counterturn.envs import Environment, Start, Step


@dataclass
class Chatter(Environment):
    """Pays 0.25 a turn for three turns, unless the task is one of every `every` that goes wrong."""

    trouble: str = ""
    every: int = 1

    def task_count(self):
        return 100

    def reset(self, task, seed):
        self.turn, self.unlucky = 0, self.trouble if task % self.every == 0 else ""
        return Start([{"role": "user", "content": "Hello"}])

    async def step(self, action):
        self.turn += 1
        if self.unlucky == "raise":
            raise ValueError("the simulator fell over")
        if self.unlucky == "hang":
            await asyncio.Event().wait()
        reply = "cat " * 500 if self.unlucky == "flood" and self.turn == 2 else "Yes."
        reward = float("nan") if self.unlucky == "nan" else 0.25
        return Step([{"role": "user", "content": reply}], reward=reward, done=self.turn == 3)


@dataclass
class TurnCounter(Method):
    """Reports how many turns the whole run has seen before."""

    start: int = 0

    def __post_init__(self):
        self.seen = self.start

    def credit(self, scored):
        turns = len(scored.turns)
        return Credit(np.zeros(turns), parts={"seen": np.full(turns, self.seen)}, statistics={"turns": turns})

    def advance(self, step, statistics):
        self.seen += statistics["turns"]

    def state(self):
        return {"seen": self.seen}

    def restore(self, state):
        self.seen = state["seen"]
