"""One instance of an environment, with its thread and its channel to the helper LLMs."""

import asyncio
import inspect
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

from counterturn.actors.sandbox.llm_gateway import Gateway, OpenChannel
from counterturn.actors.sandbox.threads import DaemonThread, LoopThread, hand_over
from counterturn.envs.core.errors import HelperError
from counterturn.envs.core.faults import is_interrupt
from counterturn.envs.core.images import Images
from counterturn.envs.core.protocol import LLM_CHANNEL, Environment, Message
from counterturn.envs.core.waiting import WaitClock, watched
from counterturn.envs.hosting.build import build_environment, class_of
from counterturn.envs.hosting.out_of_process import OutOfProcess
from counterturn.envs.hosting.plugins import AGENT, Plugin
from counterturn.envs.hosting.results import checked, has_images, with_named_images
from counterturn.envs.hosting.stacks import frames_of_task

OPENING = ("reset", "rank")
"""The methods that take an idle instance, and open a channel to the helper LLMs."""
Outcome = tuple[Any, BaseException | None]
"""What a method returned, and what it raised."""


@dataclass(frozen=True)
class EpisodeContext:
    """Holds what an `OPENING` method needs beside its arguments."""

    part: str = ""
    """The name of the environment in a mixture."""
    seed: int = 0
    """The seed for the episode's calls to helper LLMs."""
    evaluating: bool = False
    isolated: bool = False
    """Whether the instance gets a process of its own, so that a crash ends only the episode that caused it."""


@dataclass(frozen=True)
class EnvCall:
    """A call of an environment's method for one episode. The method `leave` gives the episode up before its end."""

    episode: str
    method: str
    arguments: tuple[Any, ...] = ()
    context: EpisodeContext | None = None
    replies: list[Message] | None = None
    """In a replay, these are the helper LLMs' recorded replies to this call, so that they are not asked again."""
    usage: dict[str, int] | None = None
    """For a step, it holds the token counts of the `context` and the `action`, and whether the action was `cut`."""


@dataclass(frozen=True)
class EnvResult:
    """Holds what an environment returned for an `EnvCall`, or why it returned nothing."""

    result: Any = None
    failure: str = ""
    """The cause, if the call failed. The episode is then over."""
    forfeits: bool = False
    """True if the failure is no fault of the infrastructure, so that a reply of the policy can have caused it."""
    replies: list[Message] = field(default_factory=list)
    images: Images = field(default_factory=dict)
    """The images that the result's messages name."""
    lowest_reward: float = 0.0
    """The environment's lowest reward, which is read after a `reset` only."""


@dataclass(frozen=True)
class Standing:
    """Says what a call was waiting for."""

    role: str | None = None
    """The role of a helper LLM."""
    frames: list[FrameType] = field(default_factory=list)
    """The coroutines of an async method, from the outermost on."""


class EnvInstance:
    """An environment that is built, played and closed on one thread, as a database connection or a browser needs.

    Without a `thread`, that is the caller's event loop's.
    """

    def __init__(self, plugin: Plugin, thread: DaemonThread | None, gateway: Gateway | None) -> None:
        self.plugin = plugin
        self.thread = thread
        self._gateway = gateway
        self.environment: Environment | None = None
        self._channel: OpenChannel | None = None
        self._restored = False
        self.clock = WaitClock()
        """Counts how long the latest call has queued, or waited for a service."""
        self.task: asyncio.Task[Any] | None = None
        """The task of the latest call on a `LoopThread`."""
        self.stood = Standing()
        """Where the latest call was when it was cancelled."""

    async def answer(self, call: EnvCall) -> EnvResult:
        """Runs a call, and returns its checked result with the helper LLMs' replies.

        If a helper LLM failed, that failure is raised in place of whatever the environment made of it.
        """
        self.clock = WaitClock()
        if call.method in OPENING and self._gateway:
            self.close_channel()
            context = call.context or EpisodeContext()
            self._channel = self._gateway.connect(call.episode, context.seed, context.evaluating)
        self._restored = call.method == "restore" or (self._restored and call.method != "reset")
        if call.method == "step" and call.replies is not None and not (self._restored or self.replay_safe):
            raise HelperError("The environment gave no snapshot, and without replay_safe it is not replayed.")
        if channel := self._channel:
            channel.recorded = None if call.replies is None else list(call.replies)
        arguments = call.arguments
        if call.usage and self.plugin.name == AGENT:  # Any other environment may pass the action on as it is.
            arguments = (arguments[0] | {"usage": call.usage},)
        try:
            result = await self.call(call.method, *arguments)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if not (channel and channel.failure):
                raise RuntimeError("The environment's call was cancelled.") from error
        except Exception:
            if not (channel and channel.failure):
                raise
        except BaseException as error:  # Some libraries end a call that takes too long with one.
            closed = isinstance(error, GeneratorExit) and not (error.__traceback__ and error.__traceback__.tb_next)
            if closed or (is_interrupt(error) and not self.thread):
                raise
            raise RuntimeError(f"The environment raised {error!r}.") from error
        if channel and channel.failure:
            raise channel.failure from None
        if channel and channel.recorded:
            raise HelperError(
                f"The replay differs from the record: it asks llm.{channel.recorded[0]['llm']} less often."
            )
        result = checked(call.method, result)
        images = Images()
        if has_images(result):
            result = await asyncio.to_thread(with_named_images, result, images)
        lowest = checked("lowest_reward", await self.call("lowest_reward")) if call.method == "reset" else 0.0
        return EnvResult(result, replies=self.take_replies(), images=images, lowest_reward=lowest)

    @property
    def replay_safe(self) -> bool:
        """Tells whether the environment has been built and allows its actions to be played again."""
        return bool(self.environment and self.environment.replay_safe)

    async def load(self) -> None:
        """Waits for an import that happens once for all instances, as that of an agent's file does."""
        if self.thread:
            return
        if issubclass(type(self.environment) if self.environment else class_of(self.plugin), OutOfProcess):
            await self.call("load")

    def take_replies(self) -> list[Message]:
        """Returns the helper LLMs' replies that have come since it was last called."""
        if not self._channel:
            return []
        replies, self._channel.replies = self._channel.replies, []
        return replies

    async def call(self, method: str, *arguments: Any, outside_loop: bool = False) -> Any:
        """Runs a method of the environment on the instance's thread, and returns its result unchecked.

        With `outside_loop`, a method that is never `async` may run an event loop of its own there.
        """
        if not self.thread:
            result = self.call_here(method, *arguments)
            return await result if inspect.isawaitable(result) else result
        # A future of asyncio never ends if it is given StopIteration, and drops the traceback of some other errors.
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        loop = self.thread.loop if isinstance(self.thread, LoopThread) and not outside_loop else None
        started: list[asyncio.Task[None]] = []
        if loop:
            self.task = None
            loop.call_soon_threadsafe(lambda: started.append(loop.create_task(self._await(outcome, method, arguments))))
        else:
            self.thread.post(partial(self._run, outcome, method, arguments))
        try:
            result, error = await outcome
        except asyncio.CancelledError:
            role = next(iter(self._channel.calls.values()), None) if self._channel else None
            self.stood = Standing(role, frames_of_task(self.task) if self.task else [])
            if loop and not loop.is_closed():
                loop.call_soon_threadsafe(lambda: started[0].cancel())
            raise
        if error is not None:
            raise error
        return result

    def close_channel(self) -> None:
        """Closes the episode's channel to the helper LLMs, and cancels its calls in flight."""
        if self._gateway and self._channel:
            self._gateway.disconnect(self._channel)
            self._channel = None

    def kill(self) -> bool:
        """Kills the environment's processes, and tells whether it has its own. A call on a thread cannot be ended."""
        self.close_channel()
        if not isinstance(self.environment, OutOfProcess):
            return False
        self.environment.kill()
        return True

    async def close(self) -> None:
        """Closes the channel, and the environment if it has been built."""
        self.close_channel()
        if self.environment:
            await self.call("close")

    def _run(self, outcome: asyncio.Future[Outcome], method: str, arguments: tuple[Any, ...]) -> None:
        if outcome.cancelled():
            return
        try:
            with watched(self.clock):
                result = self.call_here(method, *arguments)
        except BaseException as error:
            hand_over(outcome, (None, error))
        else:
            hand_over(outcome, (result, None))

    async def _await(self, outcome: asyncio.Future[Outcome], method: str, arguments: tuple[Any, ...]) -> None:
        if outcome.cancelled():
            return
        self.task = asyncio.current_task()
        try:
            with watched(self.clock):
                result = self.call_here(method, *arguments)
                result = await result if inspect.isawaitable(result) else result
        except BaseException as error:
            hand_over(outcome, (None, error))
        else:
            hand_over(outcome, (result, None))

    def call_here(self, method: str, *arguments: Any) -> Any:
        """Runs a method, or reads an attribute, on the calling thread. The first call builds the environment."""
        self.environment = self.environment or build_environment(self.plugin)
        if method in OPENING and self._channel:
            setattr(self.environment, LLM_CHANNEL, self._channel)
        member = getattr(self.environment, method)
        return member(*arguments) if callable(member) else member
