"""Drives an episode of verifiers through `reset` and `step`.

verifiers calls a model. Here that model is a local server, at which each call waits for the policy's next action.
"""

import asyncio
import importlib
import json
import os
import re
import secrets
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from counterturn.envs.adapters.verifiers_keys import Keys
from counterturn.envs.core.errors import HelperError, InputError, require
from counterturn.envs.core.faults import EnvironmentCrash
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.speech import spoken
from counterturn.envs.data.splits import split_by_content

try:
    import verifiers.v1 as vf
    from aiohttp import web
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.harnesses.null import NullHarness
    from verifiers.v1.utils import compile as pairing
    from verifiers.v1.utils import loaders

    from counterturn.envs.toolkit.completions import completion, listen, respond
except ModuleNotFoundError as missing:
    raise InputError(
        f"env.name=verifiers needs verifiers 0.4, and {sys.executable} has no {missing.name}. "
        "Install it: pip install 'counterturn[verifiers]', or name an interpreter that has it in env.python."
    ) from missing

SEVERAL = "The environment gives the policy several conversations, and an episode holds one."
OUTAGE = re.compile(
    r"^[ |]*(?:[\w.]+\.)?(?:Provider|Sandbox|Toolset|Interception|Tunnel|RateLimit|\w*Connect\w*)Error\b", re.MULTILINE
)
"""verifiers keeps an error as text. These types, at the start of a line of it, are faults of the infrastructure."""
HARNESS = "counterturn_chat"
"""verifiers finds a harness by the name of a top-level module."""
sys.modules[HARNESS] = importlib.import_module("counterturn.envs.adapters.verifiers_harness")


@dataclass(frozen=True)
class _Call:
    """Holds one request from verifiers, and the future that the policy's action completes."""

    conversation: str
    request: dict[str, Any]
    action: asyncio.Future[Message]

    def answer(self, action: Message) -> None:
        if not self.action.done():  # verifiers hangs up at a time-out of its own.
            self.action.set_result(action)


@dataclass
class Episodes(Keys, Environment):
    """Runs a taskset's episodes one at a time in the subprocess, and owns the server that verifiers calls."""

    def __post_init__(self) -> None:
        if self.file:  # Tool servers import it too, in processes of their own.
            sys.path.insert(0, folder := str(self.file.parent))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        try:
            self._environment = loaders.load_environment(self._config(self.file.stem if self.file else self.taskset))
            self._require_runtimes()
        except (ModuleNotFoundError, AttributeError, TypeError, ValueError) as error:
            raise InputError(f"verifiers cannot load {self.file or self.taskset}: {error}") from error
        self._tasks = list(self._environment.taskset.take(self.limit))
        self._stack = AsyncExitStack()
        self._context = None
        self._episode: asyncio.Task[Any] | None = None
        self._calls: asyncio.Queue[_Call] = asyncio.Queue()
        self._waiting: _Call | None = None

    def task_count(self) -> int:
        return len(self._tasks)

    def tasks(self, split: Split) -> Sequence[int]:
        """Splits by content, so that a task stays in its split when others are added, and so does a copy of it."""
        contents = (task.data.model_dump(mode="json", exclude={"idx", "id", "name"}) for task in self._tasks)
        return split_by_content((json.dumps(content, sort_keys=True) for content in contents), split, 0.1)

    async def reset(self, task: int, seed: int) -> Start:
        await self._leave()
        self._context = self._context or await self._serve()
        self._traces: list[Any] = []
        playing = self._environment.run_episode(self._tasks[task], self._context, on_trace=self._traces.append)
        self._episode = asyncio.create_task(playing)
        if not (call := await self._next_call()):
            self._outcome()
            raise HelperError("verifiers ended the episode before the policy's first turn.")
        return Start(_texts(call.request["messages"]), call.request.get("tools", []))

    async def step(self, action: Message) -> Step:
        last = self._waiting
        assert last
        calls = {"tool_calls": action["tool_calls"]} if action.get("tool_calls") else {}
        last.answer({"role": "assistant", "content": spoken(action["content"]).strip(), **calls})
        if not (call := await self._next_call()):
            return self._outcome()
        if call.conversation != last.conversation:
            raise HelperError(SEVERAL)
        return Step(_texts(call.request["messages"][len(last.request["messages"]) + 1 :]))

    async def cut_short(self) -> Step:
        """Stops the episode and has verifiers score it so far. verifiers discards the answer to the stopped call."""
        assert self._waiting
        for trace in self._traces:
            trace.stop("max_turns")
        self._waiting.answer({"role": "assistant", "content": ""})
        if await self._next_call():
            raise HelperError(SEVERAL)
        return self._outcome()

    def lowest_reward(self) -> float:
        return self.forfeit

    async def close(self) -> None:
        await self._leave()
        await self._stack.aclose()

    def _config(self, taskset: str) -> Any:
        """Returns verifiers' configuration, with our chat harness and a local runtime as the defaults.

        Upstream's default gives an agent a shell, in a sandbox in the authors' cloud.
        """
        table = self.options | {"taskset": self.options.get("taskset", {}) | {"id": taskset}}
        require(
            loaders.default_harness_id(taskset) == "bash" or issubclass(loaders.harness_class(taskset), NullHarness),
            f"{taskset} brings a harness of its own, and the adapter plays by chat and tools alone.",
        )
        agents = agent_config_fields(loaders.resolve_env_config(table))
        ours = [name for name, agent in agents.items() if agent.client is None]
        require(
            len(ours) == 1,
            f"The policy plays one agent, and {taskset} has: {', '.join(agents)}. "
            "Give each of the others its env.options.AGENT.model and env.options.AGENT.client.base_url.",
        )
        for name in agents:
            table[name] = {"runtime": {"type": "subprocess"}, "harness": {"id": HARNESS}} | table.get(name, {})
        (self._policy_agent,) = ours
        table[self._policy_agent] |= {"harness": {"id": HARNESS}}
        return loaders.resolve_env_config(table)

    def _require_runtimes(self) -> None:
        agent = getattr(self._environment.config, self._policy_agent)
        kind = self._environment.taskset.task_type()
        pairing.validate_pairing(loaders.load_harness(agent.harness), kind, agent.runtime)

    async def _serve(self) -> Any:
        """Starts the model that verifiers calls, and what its episodes share."""
        secret = secrets.token_hex(16)
        runner, address = await listen(f"/{secret}/chat/completions", self._complete)
        self._stack.push_async_callback(runner.cleanup)
        await self._stack.enter_async_context(self._environment.serving())
        client = vf.EvalClientConfig(base_url=f"{address}/{secret}", api_key_var="COUNTERTURN_NO_KEY")
        return vf.ModelContext("policy", client)

    async def _complete(self, request: web.Request) -> web.Response:
        call = _Call(request.headers["X-Session-ID"], await request.json(), asyncio.Future())
        self._calls.put_nowait(call)
        return respond(call.request, completion(secrets.token_hex(8), "policy", await call.action, "stop", 0, 0))

    async def _next_call(self) -> _Call | None:
        """Waits for verifiers' next call of the model. Returns None if the episode ends first."""
        assert self._episode
        calling = asyncio.create_task(self._calls.get())
        await asyncio.wait([calling, self._episode], return_when=asyncio.FIRST_COMPLETED)
        self._waiting = None if calling.cancel() else calling.result()
        return self._waiting

    def _outcome(self) -> Step:
        assert self._episode
        episode = self._episode.result()
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            cause = "\n".join(error.traceback or f"{error.type}: {error.message}" for error in errors).strip()
            down = any(OUTAGE.search(f"{error.type}\n{error.traceback}") for error in errors)
            raise (HelperError if down else EnvironmentCrash)(f"verifiers failed the episode:\n{cause}")
        (trace,) = (candidate for candidate in episode.traces if candidate.agent.name == self._policy_agent)
        if trace.is_timeout and trace.stop_condition != "agent_timeout":
            raise EnvironmentCrash(f"verifiers did not score the episode: {trace.stop_condition}.")
        parts = {name: reward.value for name, reward in trace.rewards.items() if reward is not None}
        return Step(
            reward=trace.reward,
            done=True,
            success=trace.reward >= self.success_reward,
            metrics={name: value for name, value in (trace.metrics | parts).items() if value is not None},
            truncated=trace.is_truncated or trace.is_timeout,
        )

    async def _leave(self) -> None:
        """Ends an episode that the policy did not finish."""
        if self._episode and self._episode.cancel():
            await asyncio.wait([self._episode])
        if self._waiting:
            self._waiting.action.cancel()


def _texts(messages: list[Message]) -> list[Message]:
    """Returns the messages with each list of content parts joined into one text."""
    plain = []
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list):
            require(all(part["type"] == "text" for part in content), "The adapter for verifiers takes no images.")
            content = "\n".join(part["text"] for part in content)
        plain.append(message | {"content": content})
    return plain
