"""A user's environments that raise, or return odd values, for some replies."""

import asyncio
import os
import socket
import sys
import threading
import urllib.error
import urllib.request
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs import Environment, RunError, Start, Step
from counterturn.envs.core.errors import HelperError, UnusableReply


def user(text):
    return [{"role": "user", "content": text}]


def call_a_server_that_is_down():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{unused.getsockname()[1]}")


def throw(error):
    raise error


TROUBLES = {
    "crash": lambda: {}["tool"],
    "stop": lambda: next(iter(())),
    "exit": lambda: sys.exit(3),
    "die": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), 9),
    "generator": lambda: throw(GeneratorExit()),
    "cancel": lambda: throw(asyncio.CancelledError()),
    "timeout": lambda: throw(TimeoutError("the query took too long")),
    "surrogate": lambda: throw(ValueError("half of \ud83d")),
    "verbose": lambda: throw(ValueError("x" * 10**6)),
    "unusable": lambda: throw(UnusableReply("llm.user said nothing.")),
    "rejected": lambda: throw(urllib.error.HTTPError("", 400, "Bad Request", None, None)),
    "down": call_a_server_that_is_down,
    "limited": lambda: throw(urllib.error.HTTPError("", 429, "Too Many Requests", None, None)),
    "helper": lambda: throw(HelperError("llm.user is down.")),
    "marked": lambda: throw(RunError("The database is down.")),
}


@dataclass
class Obedient(Environment):
    """Does what the reply says. Each turn costs `cost`, and a win pays 1."""

    cost: float = 0.0
    lowest: float = 0.0

    def task_count(self):
        return 100

    def lowest_reward(self):
        return self.lowest

    def reset(self, task, seed):
        return Start(user("Go."))

    def step(self, action):
        TROUBLES.get(said := action["content"], int)()
        if said == "resign":
            return Step(reward=5, success=True, forfeit=True)
        if said == "flood":
            return Step(user("x" * 50_000_000))
        won = said == "win"
        return Step(user("Go on."), reward=won - self.cost, done=won or said == "lose", success=won)


class AsyncObedient(Obedient):
    async def step(self, action):
        if action["content"] == "hang":
            await asyncio.Event().wait()
        return super().step(action)


class Unready(Obedient):
    def reset(self, task, seed):
        raise KeyError("task")


class Judged(Obedient):
    """Its judge pays 1 for each conversation that it is shown together with another."""

    def ranks_groups(self):
        return True

    def rank(self, task, seed, conversations):
        for conversation in conversations:
            TROUBLES.get(conversation[1]["content"].removeprefix("judge "), int)()
        return [Step(reward=len(conversations) - 1.0)] * len(conversations)


@dataclass
class Moody(Environment):
    """Goes by the bytes of a random policy's reply. Every turn costs 1, and it states no lowest reward."""

    replay_safe = True
    always: bool = False

    def task_count(self):
        return 100

    def reset(self, task, seed):
        self.turn = 0
        return Start(user("Go."))

    def step(self, action):
        self.turn += 1
        if self.always or sum(action["content"].encode()) % 4 == 0:
            raise ValueError(f"cannot read {action['content']!r} \ud83d")
        return Step(user("Go on \ud83d"), reward=-1, done=self.turn == 2, info={"id": 2**80, "gap": float("nan")})


class Unprintable(Moody):
    """In its odd tasks, an observation has tool calls that are no list."""

    def tasks(self, split):
        return range(2 * (split == "train"))

    def reset(self, task, seed):
        self.more = {"role": "assistant", "tool_calls": 7} if task % 2 else {}
        return super().reset(task, seed)

    def step(self, action):
        return Step([user("Go on.")[0] | self.more])


class Halves(Obedient):
    """Wins, raises and meets an outage in turn, whatever the replies are."""

    def reset(self, task, seed):
        self.says = ("win", "win", "crash", "marked")[task % 4]
        return super().reset(task, seed)

    def tasks(self, split):
        return range(8) if split == "test" else range(8, 12)

    def step(self, action):
        return super().step({"content": self.says})


@dataclass
class Fragile(Obedient):
    """The first reply that any instance gets kills its process, each time. The link `deadly` keeps its checksum."""

    replay_safe = True
    deadly: str = ""

    def step(self, action):
        checksum = str(zlib.crc32(action["content"].encode()))
        with suppress(FileExistsError):
            Path(self.deadly).symlink_to(checksum)
        return super().step({"content": "kill" if Path(self.deadly).readlink().name == checksum else "win"})


class StuckInAThread(Obedient):
    async def step(self, action):
        await asyncio.to_thread(threading.Event().wait)
