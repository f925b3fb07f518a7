"""A user's environments whose calls never return, if they are told to."""

import asyncio
import threading
from dataclasses import dataclass

from counterturn.envs import Environment, Start, Step

RELEASED = threading.Event()
BLOCKING = threading.Event()


def look_up():
    BLOCKING.set()
    RELEASED.wait()


@dataclass
class Plain(Environment):
    at_reset: bool = False

    def task_count(self):
        return 100

    def reset(self, task, seed):
        if self.at_reset:
            look_up()
        return Start([{"role": "user", "content": "Go."}])

    def step(self, action):
        if action["content"] == "block":
            look_up()
        return Step(reward=1, done=True)


class Async(Plain):
    async def reset(self, task, seed):
        return super().reset(task, seed)

    async def step(self, action):
        if action["content"] == "wait":
            await asyncio.Event().wait()
        return super().step(action)
