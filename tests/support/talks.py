"""A user's environments that call helper LLMs, hang or leak. They need the standard library alone."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs import Environment, InputError, Start, Step

LEAKED = []


@dataclass
class Interview(Environment):
    """Passes each action to the user, and pays 1 where the last reply is "good"."""

    replay_safe = True
    turns: int = 2
    roles: tuple[str, ...] = ("user",)

    def task_count(self):
        return 100

    def helper_roles(self):
        return self.roles

    def reset(self, task, seed):
        self.left = self.turns
        return Start([{"role": "user", "content": "Go."}])

    def step(self, action):
        return self.answer(
            [self.say(role, [{"role": "user", "content": action["content"]}]) for role in self.roles][-1]
        )

    def say(self, role, messages):
        return self.helper_llm(role).ask(messages)

    def answer(self, reply):
        self.left -= 1
        won = not self.left and reply == "good"
        return Step([{"role": "user", "content": reply}], reward=float(won), done=not self.left, success=won)


class AsyncInterview(Interview):
    async def step(self, action):
        return self.answer(await self.helper_llm("user").ask_async([{"role": "user", "content": action["content"]}]))


class Careless(Interview):
    """Brings its own client, and takes any error for a bad reply."""

    def say(self, role, messages):
        url = f"{self.helper_llm(role).base_url()}/chat/completions"
        body = json.dumps({"model": "any", "messages": messages, "max_tokens": 5}).encode()
        with contextlib.suppress(Exception):
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body)
            return json.load(reply)["choices"][0]["message"]["content"]
        return "bad"


class Greeted(Interview):
    """The user speaks first."""

    def reset(self, task, seed):
        super().reset(task, seed)
        return Start([{"role": "user", "content": self.say("user", [{"role": "user", "content": "Begin."}])}])


class Formal(Interview):
    """The user speaks first, in JSON."""

    def reset(self, task, seed):
        super().reset(task, seed)
        return Start([json.loads(self.say("user", [{"role": "user", "content": "Begin."}]))])


@dataclass
class Trap(Environment):
    """Its first step in a run never returns, and starts a process in a session of its own. `log` notes both."""

    log: Path | None = None

    def task_count(self):
        return 100

    def reset(self, task, seed):
        return Start([{"role": "user", "content": "Go."}])

    def step(self, action):
        try:
            os.close(os.open(self.log, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            time.sleep(0.3)
            return Step(reward=1, done=True)
        child = subprocess.Popen(["sleep", "900"], start_new_session=self.escapes)
        self.log.write_text(f"{os.getpid()} {child.pid}")
        while True:
            self.sleep(900)

    escapes = True
    sleep = time.sleep


class AsyncTrap(Trap):
    """It never lets go of the interpreter's lock, so its sandbox hears nothing more."""

    escapes = False
    sleep = ctypes.PyDLL(None).sleep

    async def step(self, action):
        return super().step(action)


@dataclass
class Leak(Environment):
    """Each reset leaks a MiB into its process. `info` holds how many have."""

    def task_count(self):
        return 100

    def reset(self, task, seed):
        LEAKED.append(b"x" * 2**20)
        return Start([{"role": "user", "content": "Go."}])

    def step(self, action):
        time.sleep(0.3)
        return Step(done=True, info={"leaked": len(LEAKED)})


@dataclass
class Facts(Environment):
    notes: Path | None = None
    count: int = 3
    sizes: tuple[int, ...] = ()

    def __post_init__(self):
        if self.count < 0:
            raise InputError("env.count is negative.")

    def task_count(self):
        return self.count

    def reset(self, task, seed):
        print("noise")
        notes = self.notes.read_text() if self.notes else ""
        return Start([{"role": "user", "content": json.dumps([sys.prefix, notes, self.sizes, task])}])

    def step(self, action):
        if action["content"] == "crash":
            os._exit(3)
        return Step(reward=1 / float(action["content"]), done=True)
