"""Runs a user's async function, whose calls of the policy become observations and whose result is the reward."""

import asyncio
import functools
import importlib.util
import inspect
import math
import ssl
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from counterturn.envs.agent.endpoint import OVERFLOW, Endpoint, Waiting
from counterturn.envs.agent.joining import next_step
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.faults import chain_of, is_interrupt
from counterturn.envs.core.protocol import Environment, Message, Rewriting, Split, Start, Step
from counterturn.envs.data.task_file import read_tasks
from counterturn.envs.hosting.user_code import import_file

ENDING_SECONDS = 2
"""How long a function that is cancelled may take to clean up."""


@dataclass(kw_only=True)
class Agent(Environment):
    """Runs the user's function once for each episode, with an OpenAI client that leads to the policy."""

    function: Path
    """Names your `async def name(task, client)`, which returns the reward, as `FILE.py:name`."""
    data: Path
    """The tasks are read from this file. The function gets one record as a dict."""
    holdout: float = 0.1
    """This share of the tasks is held out, by a hash of their content."""
    forfeit: float = 0.0
    """A function gets this lowest reward if it raises after a reply, or reaches a limit and returns nothing."""

    def __post_init__(self) -> None:
        require(importlib.util.find_spec("openai"), "env.name=agent needs openai: pip install 'counterturn[agent]'")
        require(0 <= self.holdout < 1, "env.holdout must be at least 0 and below 1.")
        self._tasks = read_tasks(self.data)
        self._function = _load(str(self.function))
        self._held = AsyncExitStack()

    def task_count(self) -> int:
        return len(self._tasks)

    def tasks(self, split: Split) -> Sequence[int]:
        return self._tasks.split(split, self.holdout)

    async def reset(self, task: int, seed: int) -> Start:
        import openai

        await self.close()
        self._endpoint = Endpoint()
        url = await self._endpoint.open()
        self._held.push_async_callback(self._endpoint.close)
        # Without `trust_env`, no proxy of the machine's gets between the two ends on loopback.
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=_tls())
        client = openai.AsyncOpenAI(base_url=url, api_key="unused", timeout=None, max_retries=0, http_client=http)
        self._held.push_async_callback(client.close)
        self._agent = asyncio.create_task(self._run(self._tasks[task], client))
        self._agent.add_done_callback(self._endpoint.wake)
        self._held.push_async_callback(self._stop)
        if not (call := await self._endpoint.next_call(self._agent)):
            await self._result()
            raise InputError(f"{self.function.name} returned without calling the client that it was given.")
        self._call: Waiting = call
        return Start(call.request.messages, call.request.tools)

    async def step(self, action: Message) -> Step:
        self._endpoint.answer(last := self._call, action)
        if not (call := await self._endpoint.next_call(self._agent)):
            return self._scored(await self._result())
        self._call = call
        step = next_step(last.request, action, call.request, concurrent=call.after < self._endpoint.replies)
        return replace(step, metrics={"rewritten": float(isinstance(step, Rewriting))})

    async def cut_short(self) -> Step:
        """Refuses the waiting call.

        The function may catch that and return a reward, and is stopped if it calls again.
        """
        self._endpoint.refuse_waiting(self._call)
        if await self._endpoint.next_call(self._agent) or _is_overflow(self._agent.result()):
            await self.close()
        elif (result := await self._result()) is not None:
            return self._scored(result)
        return Step(forfeit=True)

    def lowest_reward(self) -> float:
        return self.forfeit

    async def close(self) -> None:
        await self._held.aclose()

    async def _run(self, task: dict[str, Any], client: object) -> object:
        try:
            return await self._function(task, client)
        except BaseException as error:  # In a task, SystemExit would end the loop.
            if is_interrupt(error):
                raise
            return error

    async def _stop(self) -> None:
        if self._agent.cancel():
            await asyncio.wait([self._agent], timeout=ENDING_SECONDS)

    async def _result(self) -> object:
        """Returns the result of a function that has ended, or raises its error.

        It also raises if the last request was refused, since the result then says nothing about the policy.
        """
        await self.close()
        if isinstance(result := self._agent.result(), Exception):
            raise result
        if isinstance(result, BaseException):
            raise RuntimeError(f"{self.function.name} raised {result!r}.") from result
        require(not self._endpoint.refusal, f"The last call of {self.function.name} failed. {self._endpoint.refusal}")
        return result

    def _scored(self, result: object) -> Step:
        given: dict[str, Any] = result if isinstance(result, dict) else {"reward": result}
        reward = float(given["reward"]) if hasattr(given.get("reward"), "__float__") else math.nan
        require(
            math.isfinite(reward) and given.keys() <= {"reward", "success"},
            f'{self.function.name} must return a finite number, or {{"reward": number, "success": bool}}, '
            f"and returned {result!r:.80}.",
        )
        return Step(reward=reward, done=True, success=given.get("success", reward >= 1))


def _is_overflow(error: object) -> bool:
    """Returns whether an error stems from the refusal at a limit, which a framework may wrap in another error."""
    return isinstance(error, BaseException) and any(getattr(link, "code", None) == OVERFLOW for link in chain_of(error))


def _load(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    require(source.endswith(".py"), f"env.function is named as FILE.py:function, unlike {Path(name).name}.")
    require((path := Path(source).resolve()).is_file(), f"env.function names {source}, and there is no such file.")
    function: Any = getattr(import_file(path), attribute, None)
    require(inspect.iscoroutinefunction(function), f"{source} has no `async def {attribute}(task, client)`.")
    try:
        inspect.signature(function).bind("task", "client")
    except TypeError:
        raise InputError(f"{attribute} in {source} must take two arguments: the task and the client.") from None
    return function


@functools.cache
def _tls() -> ssl.SSLContext:
    """Returns one shared TLS context. Each client would otherwise read the system's certificates again."""
    return ssl.create_default_context()
