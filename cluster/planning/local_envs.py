"""A recipe's environments and helper LLMs in this process, with no sandbox around them, so that errors propagate."""

import asyncio
import itertools
import numbers
import os
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar

from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.protocol import ChatRequest, Completion
from counterturn.actors.llm.roles import pool_of, role_groups
from counterturn.actors.sandbox.env_instance import OPENING, EnvCall, EnvInstance, EnvResult, EpisodeContext, blocks
from counterturn.actors.sandbox.llm_gateway import Gateway
from counterturn.cluster.config.llm_section import engine_options
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.placement import choose_device
from counterturn.cluster.planning.task_sampler import MixtureComponent
from counterturn.envs.core.errors import HelperError, require
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.reads import RECORDING
from counterturn.envs.data.splits import EVAL_PART

T = TypeVar("T")


async def start_helper(recipe: Recipe, pool: str) -> LLMServer:
    cast, helper = role_groups(recipe.roles)[pool], LLMServer()
    device = choose_device(recipe, pool) if cast.common.device == "auto" else cast.common.device
    await helper.start(cast, engine_options(cast, device, os.cpu_count() or 1))
    return helper


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 0


class LocalEnvs:
    """Plays one episode at a time. A helper LLM is started by its first call."""

    def __init__(self, recipe: Recipe, loop: asyncio.AbstractEventLoop, rehearsal: bool) -> None:
        self._recipe, self._loop, self._rehearsal = recipe, loop, rehearsal
        self.instances: dict[str, EnvInstance] = {}
        self.task_count = self.rehearsed = 0
        self.firsts: dict[str, int] = {}
        """The run's number of each environment's task 0."""
        self._helpers: dict[str, LLMServer] = {}
        self._spent = dict.fromkeys(recipe.roles, 0)
        self._stack = ExitStack()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.run_until_complete(work)

    def call(self, part: str, method: str, *arguments: Any) -> Any:
        """For the methods that are never `async`. They may run an event loop of their own."""
        instance = self.instances[part]
        return (
            self.run(instance.call(method, *arguments)) if instance.thread else instance.call_here(method, *arguments)
        )

    def shares(self, split: Split, *, weighted: bool) -> list[MixtureComponent]:
        """Unless they are `weighted`, a mixture's parts count alike. Those without a task or a weight are left out."""
        shares = []
        for part, own in self._recipe.environments.items():
            if part == EVAL_PART:
                continue
            tasks = self.tasks(part, split)
            if weighted and part and own.weight:
                require(len(tasks), f"env.parts.{part} has no task in env.split={split}. Give it a weight of 0.")
            shares.append(MixtureComponent(tasks, part, self.firsts[part], own.weight if weighted else 1))
        return [share for share in shares if len(share.tasks) and share.weight]

    def tasks(self, part: str, split: Split) -> Sequence[int]:
        """Returns the numbers of one environment's tasks in a split."""
        tasks: Sequence[int] = self.call(part, "tasks", split)
        numbered = hasattr(tasks, "__getitem__") and all(map(_is_number, itertools.islice(tasks, 1)))
        require(numbered, f"tasks must return a list of the tasks' numbers, and returned {tasks!r:.80}.")
        return tasks

    def locate(self, task: int) -> tuple[str, int]:
        """Its part, and that part's first task."""
        return [(part, first) for part, first in self.firsts.items() if first <= task][-1]

    async def ask(self, call: EnvCall) -> EnvResult:
        if call.method in OPENING:
            self._playing = self.instances[(call.context or EpisodeContext()).part]
        return EnvResult() if call.method == "leave" else await self._playing.answer(call)

    def open(self) -> None:
        gateway = Gateway(list(self._recipe.roles), self._complete) if self._recipe.roles else None
        if gateway:
            self.run(gateway.open())
            self._stack.callback(lambda: self.run(gateway.close()))
        for part, own in self._recipe.environments.items():
            apart = gateway and own.plugin.name and blocks(own.plugin)
            thread = ThreadPoolExecutor(1, initializer=RECORDING.set, initargs=(RECORDING.get(),)) if apart else None
            self.instances[part] = EnvInstance(own.plugin, thread, gateway)
            self._stack.callback(self._end, part)
            self.firsts[part] = self.task_count
            count = self.call(part, "task_count")
            require(_is_number(count), f"task_count must return a whole number, and returned {count!r:.80}.")
            self.task_count += int(count)

    def close(self) -> None:
        self._stack.close()

    def _end(self, part: str) -> None:
        self.instances[part].hang_up()
        if self.instances[part].environment and asyncio.iscoroutine(ending := self.call(part, "close")):
            self.run(ending)
        if thread := self.instances[part].thread:
            thread.shutdown(wait=False)

    async def _complete(self, question: ChatRequest) -> Completion:
        if self._rehearsal:
            self.rehearsed += 1
            return Completion({"role": "assistant", "content": "Hello."}, "stop", 0, 0)
        roles = self._recipe.roles
        if (budget := roles[question.role].budget) and self._spent[question.role] >= budget:
            raise HelperError(f"{question.role}.budget={budget} has been reached.")
        if (pool := pool_of(roles)[question.role]) not in self._helpers:
            self._helpers[pool] = helper = await start_helper(self._recipe, pool)
            self._stack.callback(lambda: self.run(helper.close()))
        completion = await self._helpers[pool].complete(question)
        self._spent[question.role] += completion.prompt_tokens + completion.completion_tokens
        return completion


@contextmanager
def staged(recipe: Recipe, *, rehearsal: bool = False) -> Iterator[LocalEnvs]:
    """In a `rehearsal` no helper LLM is called, and each says "Hello."."""
    # `asyncio.run` would hold a Ctrl-C back until a person's next action.
    with closing(asyncio.new_event_loop()) as loop:
        stage = LocalEnvs(recipe, loop, rehearsal)
        try:
            stage.open()
            yield stage
        finally:
            stage.close()
