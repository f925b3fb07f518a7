"""Runs a recipe's environments and helper LLMs in this process, with no sandbox, so that errors propagate."""

import asyncio
import itertools
import numbers
import os
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.protocol import ChatRequest, Completion
from counterturn.actors.llm.roles import pool_of, role_groups
from counterturn.actors.sandbox.env_instance import OPENING, EnvCall, EnvInstance, EnvResult, EpisodeContext
from counterturn.actors.sandbox.env_threads import EnvThreads
from counterturn.actors.sandbox.llm_gateway import Gateway
from counterturn.actors.sandbox.overdue import Overdue, within
from counterturn.actors.sandbox.threads import LoopThread
from counterturn.cluster.config.llm_section import engine_options
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.task_sampler import MixtureComponent
from counterturn.envs.core.errors import HelperError, require
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.reads import RECORDING
from counterturn.envs.data.splits import EVAL_PART
from counterturn.envs.hosting.build import class_of

T = TypeVar("T")

CLOSING_SECONDS = 2


async def start_llm_server(recipe: Recipe, pool: str) -> LLMServer:
    """Starts the LLM server of one pool of roles in this process, and returns it."""
    group = role_groups(recipe.roles)[pool]
    server = LLMServer()
    device: str = group.common.device
    if device == "auto" and not group.common.url:
        from counterturn.cluster.planning.placement import choose_device  # It imports torch.

        device = choose_device(recipe, pool)
    await server.start(group, engine_options(group, device, os.cpu_count() or 1))
    return server


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 0


class LocalEnvs:
    """One instance of each of a recipe's environments, which run one episode at a time in this process.

    It owns the instances and the helper LLMs, each started by its first call. `open_envs` opens and closes it.
    """

    def __init__(self, recipe: Recipe, loop: asyncio.AbstractEventLoop, stub_llms: bool, bounded: bool) -> None:
        self._recipe = recipe
        self._loop = loop
        self._stub_llms = stub_llms
        self._deadline = recipe.rollout.step_deadline if bounded else None
        self._busy: set[EnvInstance] = set()
        """The instances with a call that has not returned."""
        self.instances: dict[str, EnvInstance] = {}
        self.task_count = 0
        self.stub_calls = 0
        """The number of LLM calls that got the stub's reply."""
        self.firsts: dict[str, int] = {}
        """The run's task number for each environment's task 0."""
        self._helpers: dict[str, LLMServer] = {}
        self._spent = dict.fromkeys(recipe.roles, 0)
        self._stack = ExitStack()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine to its end on the environments' event loop, and returns its result."""
        task = self._loop.create_task(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Its error is raised here.
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # After an interrupt it would go on while the environments close.
                self._loop.run_until_complete(asyncio.wait([task], timeout=CLOSING_SECONDS))

    def call(self, part: str, method: str, *arguments: Any) -> Any:
        """Calls one of an environment's methods that are never `async`, and returns its result.

        Such a method may run an event loop of its own, so it is not called from inside ours.
        """
        instance = self.instances[part]
        if not instance.thread:
            return instance.call_here(method, *arguments)
        with self._calling(instance):
            return self.run(instance.call(method, *arguments, outside_loop=True))

    def shares(self, split: Split, *, weighted: bool) -> list[MixtureComponent]:
        """Returns each environment's tasks in a split, leaving out those with no task or no weight.

        Unless `weighted` is set, all parts of a mixture get the same weight.
        """
        components = []
        for part, environment in self._recipe.environments.items():
            if part == EVAL_PART:
                continue
            tasks = self.tasks(part, split)
            if weighted and part and environment.weight:
                require(len(tasks), f"env.parts.{part} has no task in env.split={split}. Give it a weight of 0.")
            components.append(MixtureComponent(tasks, part, self.firsts[part], environment.weight if weighted else 1))
        return [component for component in components if len(component.tasks) and component.weight]

    def tasks(self, part: str, split: Split) -> Sequence[int]:
        """Returns the numbers of one environment's tasks in a split."""
        tasks: Sequence[int] = self.call(part, "tasks", split)
        numbered = hasattr(tasks, "__getitem__") and all(map(_is_number, itertools.islice(tasks, 1)))
        require(numbered, f"tasks must return a list of the tasks' numbers, and returned {tasks!r:.80}.")
        return tasks

    def locate(self, task: int) -> tuple[str, int]:
        """Returns the part that a task of the run belongs to, and the run's number for that part's first task."""
        return [(part, first) for part, first in self.firsts.items() if first <= task][-1]

    async def ask(self, call: EnvCall) -> EnvResult:
        """Passes a call to the environment of the current episode, as a sandbox would, and returns its result."""
        if call.method in OPENING:
            self._playing = self.instances[(call.context or EpisodeContext()).part]
        with self._calling(self._playing):
            async with within(self._deadline, self._playing, call):
                return EnvResult() if call.method == "leave" else await self._playing.answer(call)

    def open(self) -> None:
        """Creates the environments and the gateway to their helper LLMs, and numbers their tasks."""
        gateway = Gateway(list(self._recipe.roles), self._complete) if self._recipe.roles else None
        if gateway:
            self.run(gateway.open())
            self._stack.callback(lambda: self.run(gateway.close()))
        for part, environment in self._recipe.environments.items():
            threads = EnvThreads(has_deadline=bool(self._deadline), has_llms=bool(gateway))
            if thread := threads.thread_for(class_of(environment.plugin)):
                thread.submit(RECORDING.set, RECORDING.get()).result()
            self.instances[part] = EnvInstance(environment.plugin, thread, gateway)
            self._stack.callback(self._end, part)
            self.firsts[part] = self.task_count
            count = self.call(part, "task_count")
            require(_is_number(count), f"task_count must return a whole number, and returned {count!r:.80}.")
            self.task_count += int(count)

    def close(self) -> None:
        """Closes the helper LLMs, the environments and the gateway."""
        self._stack.close()

    @contextmanager
    def _calling(self, instance: EnvInstance) -> Iterator[None]:
        """Marks an instance as busy for the block, and for good if a deadline or an interrupt ends that."""
        self._busy.add(instance)
        try:
            yield
        except Exception as error:
            if not (isinstance(error, Overdue) and error.hung):
                self._busy.discard(instance)
            raise
        self._busy.discard(instance)

    def _end(self, part: str) -> None:
        instance = self.instances[part]
        instance.close_channel()
        try:
            if instance.thread and instance in self._busy:  # Its `close` may wait for ever behind that call.
                if not instance.kill():
                    with suppress(Exception):
                        self.run(asyncio.wait_for(instance.close(), CLOSING_SECONDS))
            elif instance.environment and asyncio.iscoroutine(ending := self.call(part, "close")):
                loop = instance.thread.loop if isinstance(instance.thread, LoopThread) else None
                asyncio.run_coroutine_threadsafe(ending, loop).result() if loop else self.run(ending)
        finally:
            if instance.thread:
                instance.thread.shutdown()

    async def _complete(self, request: ChatRequest) -> Completion:
        if self._stub_llms:
            self.stub_calls += 1
            return Completion({"role": "assistant", "content": "Hello."}, "stop", 0, 0)
        roles = self._recipe.roles
        if (budget := roles[request.role].budget) and self._spent[request.role] >= budget:
            raise HelperError(f"{request.role}.budget={budget} has been reached.")
        if (pool := pool_of(roles)[request.role]) not in self._helpers:
            self._helpers[pool] = server = await start_llm_server(self._recipe, pool)
            self._stack.callback(lambda: self.run(server.close()))
        completion = await self._helpers[pool].complete(request)
        self._spent[request.role] += completion.prompt_tokens + completion.completion_tokens
        return completion


@contextmanager
def open_envs(recipe: Recipe, *, stub_llms: bool = False, bounded: bool = False) -> Iterator[LocalEnvs]:
    """Yields a recipe's open environments, and closes them afterwards.

    With `stub_llms`, no helper LLM is started, and every call to one gets the reply "Hello.". With `bounded`, an
    episode's calls run on the threads that a sandbox would give them, and raise `Overdue` past `rollout.step_deadline`.
    """
    # `asyncio.run` would delay a Ctrl-C until the user's next action in `counterturn play`.
    with closing(asyncio.new_event_loop()) as loop:
        envs = LocalEnvs(recipe, loop, stub_llms, bounded)
        try:
            envs.open()
            yield envs
        finally:
            envs.close()
