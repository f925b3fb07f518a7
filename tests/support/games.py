"""A user's environments and method, loaded by file name."""

import asyncio
import enum
import os
import random
import signal
import sqlite3
from dataclasses import dataclass, field
from pathlib import Path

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
        if self.unlucky == "outage":
            raise ConnectionError("the simulator is down")
        if self.unlucky == "escape":
            raise BaseException("timed out")
        if self.unlucky == "hang":
            await asyncio.Event().wait()
        await asyncio.sleep(1 if self.unlucky == "dawdle" else 0)
        reply = "cat " * 500 if self.unlucky == "flood" and self.turn == 2 else "Yes."
        reward = float("nan") if self.unlucky == "nan" else 0.25
        return Step([{"role": "user", "content": reply}], reward=reward, done=self.turn == 3)


class Mood(enum.Enum):
    CALM = "calm"


@dataclass
class Ledger(Environment):
    """Holds what must stay on one thread, has keys of several types, and cuts each episode at its first step."""

    data: str = ""
    notes: Path | None = None
    mood: Mood = Mood.CALM
    entries: list[int] = field(default_factory=list)
    tools: bool = False

    def __post_init__(self):
        self.database = sqlite3.connect(":memory:")
        self.entries.append(1)

    def task_count(self):
        return 100

    def reset(self, task, seed):
        tools = [{"type": "function", "function": {"name": "add"}}] * self.tools
        return Start([{"role": "user", "content": str(self.database.execute("select 1").fetchone())}], tools)

    def step(self, action):
        self.database.execute("select 1")
        return Step(reward=len(self.entries) * (self.mood is Mood.CALM), truncated=True)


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


@dataclass
class Tail(Environment):
    """Each episode's number of turns is drawn from a Pareto distribution, so that a few are very long."""

    shortest: int = 2
    longest: int = 40

    def task_count(self):
        return 1000

    def reset(self, task, seed):
        self.seed, self.left = seed, None
        return Start([{"role": "user", "content": "Go."}])

    def step(self, action):
        if self.left is None:  # The first action decides, so that the episodes of a group differ.
            drawn = random.Random(f"{self.seed} {action['content']}").paretovariate(1.0)
            self.left = min(self.longest, int(self.shortest * drawn))
        self.left -= 1
        return Step([{"role": "user", "content": "Go on."}], done=not self.left)


@dataclass
class Stragglers(Environment):
    """Episodes of two turns, of which one in `one_in` waits `seconds` at each turn."""

    one_in: int = 50
    seconds: float = 0.0

    def task_count(self):
        return 1000

    def reset(self, task, seed):
        self.seed, self.turns = seed, 0
        return Start([{"role": "user", "content": "Go."}])

    async def step(self, action):
        if not self.turns:  # The first action decides, so that the episodes of a group differ.
            self.slow = random.Random(f"{self.seed} {action['content']}").random() < 1 / self.one_in
        self.turns += 1
        await asyncio.sleep(self.seconds * self.slow)
        return Step([{"role": "user", "content": "Go on."}], done=self.turns == 2)


@dataclass
class Gate(Environment):
    """Episodes of one turn. Those of the task `blocked` wait for as long as the file that GATE names exists."""

    blocked: int = 0
    replay_safe = True

    def task_count(self):
        return 100

    def reset(self, task, seed):
        self.task = task
        return Start([{"role": "user", "content": "Go."}])

    async def step(self, action):
        while self.task == self.blocked and Path(os.environ["GATE"]).exists():
            await asyncio.sleep(0.05)
        return Step(reward=len(action["content"]) % 2, done=True)


@dataclass
class Noise(Method):
    """Draws from the global generators, as a careless method would."""

    def credit(self, scored):
        return Credit(np.random.normal(size=len(scored.turns)) * random.random())


@dataclass
class Crash(Method):
    def credit(self, scored):
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Minefield(Environment):
    """Of its four tasks, the `mines` kill its process. It notes each episode that begins in `log`."""

    log: Path | None = None
    raises: bool = False
    mines: tuple[int, ...] = (2,)

    def task_count(self):
        return 4

    def tasks(self, split):
        return range(4 * (split == "train"))

    def reset(self, task, seed):
        self.task = task
        if self.log and seed:  # The check before the run has the seed 0.
            with self.log.open("a") as file:
                file.write(f"{task} {seed}\n")
        return Start([{"role": "user", "content": "Go."}])

    def step(self, action):
        if self.task in self.mines and self.raises:
            raise ConnectionError("a mine")
        if self.task in self.mines:
            os.kill(os.getpid(), signal.SIGKILL)
        return Step(reward=len(action["content"]) % 2, done=True)


class SafeMinefield(Minefield):
    replay_safe = True
