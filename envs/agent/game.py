"""Runs a user's async function, whose calls of the policy become observations and whose result is the reward."""

import asyncio
import functools
import importlib.util
import inspect
import math
import ssl
import sys
import traceback
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from counterturn.envs.agent.endpoint import Endpoint, Waiting
from counterturn.envs.agent.joining import next_step
from counterturn.envs.agent.requests import tell_once
from counterturn.envs.errors import AgentError, InputError, require
from counterturn.envs.plugins import import_file
from counterturn.envs.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.task_file import read_tasks

OF_BAD_REPLIES = (
    *("ValueError", "LookupError", "TypeError", "AttributeError", "ArithmeticError", "AssertionError"),
    *("SyntaxError", "RecursionError", "FileNotFoundError", "LengthFinishReasonError"),
)
"""What code raises when it trusts a reply that is malformed."""
ENDING_SECONDS = 2


@dataclass(kw_only=True)
class Agent(Environment):
    function: Path
    """`FILE.py:name`. As a path it is relative to its recipe."""
    data: Path
    holdout: float = 0.1
    forfeit: float = 0.0
    """The reward of an episode in which the policy kept the function from returning one."""
    scored_errors: tuple[str, ...] = OF_BAD_REPLIES
    """The exceptions, with their subclasses, that are laid to the policy once it has replied."""
    replay_safe: bool = False  # type: ignore[misc]

    def __post_init__(self) -> None:
        require(importlib.util.find_spec("openai"), "env.name=agent needs openai: pip install 'counterturn[agent]'")
        require(0 <= self.holdout < 1, "env.holdout must be at least 0 and below 1.")
        self._tasks, self._function = read_tasks(self.data), _load(str(self.function))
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
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=_tls())
        client = openai.AsyncOpenAI(base_url=url, api_key="unused", timeout=None, max_retries=0, http_client=http)
        self._held.push_async_callback(client.close)
        self._agent = asyncio.create_task(self._run(self._tasks[task], client))
        self._agent.add_done_callback(self._endpoint.wake)
        self._held.push_async_callback(self._stop)
        if not (call := await self._endpoint.next_call(self._agent)):
            await self.close()
            if isinstance(result := self._agent.result(), BaseException):
                raise AgentError(_traceback(result))
            raise AgentError(f"{self.function.name} returned without calling the client that it was given.")
        self._call: Waiting = call
        return Start(call.request.messages, call.request.tools)

    async def step(self, action: Message) -> Step:
        self._endpoint.answer(last := self._call, action)
        if call := await self._endpoint.next_call(self._agent):
            self._call = call
            step = next_step(last.request, action, call.request, concurrent=call.after < self._endpoint.replies)
            return replace(step, metrics={"rewritten": float(step.history is not None)})
        await self.close()
        if (result := self._agent.result()) is None:  # A loop over the policy's replies ran out.
            tell_once(f"{self.function.name} returned None, which is scored as env.forfeit={self.forfeit:g}.")
        elif not isinstance(result, BaseException):
            return self._scored(result)
        elif self._is_the_policys(result):
            kind, frames = type(result).__name__, _frames(result)
            tell_once(f"The agent raised {kind} after a reply, which is scored as env.forfeit. It was at:\n{frames}")
            return replace(self._forfeited(), info={"error": _traceback(result)})
        else:
            raise AgentError(_traceback(result))
        return self._forfeited()

    async def cut_short(self) -> Step:
        """The function may catch the refusal and still return a reward. It is stopped if it calls again."""
        self._endpoint.refuse_waiting(self._call)
        result = None if await self._endpoint.next_call(self._agent) else self._agent.result()
        await self.close()
        return self._forfeited() if result is None or isinstance(result, BaseException) else self._scored(result)

    async def close(self) -> None:  # type: ignore[override]
        await self._held.aclose()

    async def _run(self, task: dict[str, Any], client: object) -> object:
        try:
            return await self._function(task, client)
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # In a task, SystemExit would end the loop.
            return error

    async def _stop(self) -> None:
        if self._agent.cancel():
            await asyncio.wait([self._agent], timeout=ENDING_SECONDS)

    def _is_the_policys(self, error: BaseException) -> bool:
        if parts := getattr(error, "exceptions", None):
            return all(map(self._is_the_policys, parts))
        return any(kind.__name__ in self.scored_errors for kind in type(error).__mro__)

    def _forfeited(self) -> Step:
        return Step(reward=self.forfeit, done=True, metrics={"forfeited": 1.0})

    def _scored(self, result: object) -> Step:
        given = result if isinstance(result, dict) else {"reward": result}
        reward = float(given["reward"]) if hasattr(given.get("reward"), "__float__") else math.nan
        if not math.isfinite(reward) or given.keys() - {"reward", "success"}:
            raise AgentError(
                f'{self.function.name} must return a finite number, or {{"reward": number, "success": bool}}, '
                f"and returned {result!r:.80}."
            )
        return Step(reward=reward, done=True, success=given.get("success", reward >= 1), metrics={"forfeited": 0.0})


def _load(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    require(source.endswith(".py"), f"env.function is named as FILE.py:function, unlike {Path(name).name}.")
    require((path := Path(source).resolve()).is_file(), f"env.function names {source}, and there is no such file.")
    if str(path.parent) not in sys.path:  # It imports the modules beside it, as it does when run as a script.
        sys.path.append(str(path.parent))
    function: Any = getattr(import_file(path), attribute, None)
    require(inspect.iscoroutinefunction(function), f"{source} has no `async def {attribute}(task, client)`.")
    try:
        inspect.signature(function).bind("task", "client")
    except TypeError:
        raise InputError(f"{attribute} in {source} must take two arguments: the task and the client.") from None
    return function


@functools.cache
def _tls() -> ssl.SSLContext:
    """Each client would otherwise read the system's certificates anew."""
    return ssl.create_default_context()


def _frames(error: BaseException) -> str:
    return "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()


def _traceback(error: BaseException) -> str:
    """From the user's function down."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).strip()
