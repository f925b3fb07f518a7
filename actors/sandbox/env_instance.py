"""One environment at play: its thread, and its line to the helper LLMs."""

import asyncio
import inspect
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from counterturn.actors.sandbox.llm_gateway import Gateway, OpenChannel
from counterturn.envs.core.errors import HelperError
from counterturn.envs.core.faults import is_interrupt
from counterturn.envs.core.images import Images
from counterturn.envs.core.protocol import LLM_CHANNEL, Environment, Message
from counterturn.envs.core.waiting import WaitClock, watched
from counterturn.envs.hosting.build import build_environment
from counterturn.envs.hosting.plugins import AGENT, ENVIRONMENTS, Plugin, find_class
from counterturn.envs.hosting.remote import Remote
from counterturn.envs.hosting.results import checked, has_images, with_named_images

OPENING = ("reset", "rank")
"""The methods that take an idle instance, and a line to the helper LLMs."""


@dataclass(frozen=True)
class EpisodeContext:
    """What an `OPENING` method needs beside its arguments."""

    part: str = ""
    """Of a mixture."""
    seed: int = 0
    """The helper LLMs'."""
    evaluating: bool = False
    isolated: bool = False
    """Whether the instance gets a process of its own, so that a crash ends only the episode that caused it."""


@dataclass(frozen=True)
class EnvCall:
    """A method of the environment, or `leave` for an episode that is given up before it has ended."""

    episode: str
    method: str
    arguments: tuple[Any, ...] = ()
    context: EpisodeContext | None = None
    replies: list[Message] | None = None
    """In a replay: what the helper LLMs said to this call, which they are not asked again."""
    usage: dict[str, int] | None = None
    """Of a step's action: the tokens of its `context` and its own, and whether it was `cut`."""


@dataclass(frozen=True)
class EnvResult:
    """What an environment gave for a `EnvCall`, or why it gave nothing."""

    result: Any = None
    failure: str = ""
    """Its cause. The episode is then over."""
    forfeits: bool = False
    """True if the failure is no fault of the infrastructure, so that a reply of the policy can have caused it."""
    replies: list[Message] = field(default_factory=list)
    images: Images = field(default_factory=dict)
    """Those that the result's messages name."""
    lowest_reward: float = 0.0
    """What the environment states after a `reset`."""


def blocks(plugin: Plugin) -> bool:
    if plugin.python:
        return True
    kind = find_class(plugin.name, ENVIRONMENTS, Environment)
    return not any(map(inspect.iscoroutinefunction, (kind.reset, kind.step)))


class EnvInstance:
    """An environment that is built, played and closed on one thread, as a database connection or a browser needs.

    Without a `thread`, that is the event loop's.
    """

    def __init__(self, plugin: Plugin, thread: Executor | None, gateway: Gateway | None) -> None:
        self.plugin, self.thread, self._gateway = plugin, thread, gateway
        self.environment: Environment | None = None
        self._line: OpenChannel | None = None
        self._restored = False
        self.clock = WaitClock()
        """Counts how long the latest call has queued, or waited for a service."""

    async def answer(self, call: EnvCall) -> EnvResult:
        """A helper's failure is raised in place of whatever the environment made of it."""
        self.clock = WaitClock()
        if call.method in OPENING and self._gateway:
            self.hang_up()
            context = call.context or EpisodeContext()
            self._line = self._gateway.connect(call.episode, context.seed, context.evaluating)
        self._restored = call.method == "restore" or (self._restored and call.method != "reset")
        if call.method == "step" and call.replies is not None and not (self._restored or self.replay_safe):
            raise HelperError("The environment gave no snapshot, and without replay_safe it is not replayed.")
        if line := self._line:
            line.recorded = None if call.replies is None else list(call.replies)
        arguments = call.arguments
        if call.usage and self.plugin.name == AGENT:  # Any other environment may pass the action on as it is.
            arguments = (arguments[0] | {"usage": call.usage},)
        try:
            result = await self.call(call.method, *arguments)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if not (line and line.failure):
                raise RuntimeError("The environment's call was cancelled.") from error
        except Exception:
            if not (line and line.failure):
                raise
        except BaseException as error:  # Some libraries end a call that takes too long with one.
            closed = isinstance(error, GeneratorExit) and not (error.__traceback__ and error.__traceback__.tb_next)
            if closed or (is_interrupt(error) and not self.thread):
                raise
            raise RuntimeError(f"The environment raised {error!r}.") from error
        if line and line.failure:
            raise line.failure from None
        if line and line.recorded:
            raise HelperError(f"The replay differs from the record: it asks llm.{line.recorded[0]['llm']} less often.")
        result, images = checked(call.method, result), Images()
        if has_images(result):
            result = await asyncio.to_thread(with_named_images, result, images)
        lowest = checked("lowest_reward", await self.call("lowest_reward")) if call.method == "reset" else 0.0
        return EnvResult(result, replies=self.take_replies(), images=images, lowest_reward=lowest)

    @property
    def replay_safe(self) -> bool:
        return bool(self.environment and self.environment.replay_safe)

    def awaited_role(self) -> str | None:
        return next(iter(self._line.calls.values()), None) if self._line else None

    def take_replies(self) -> list[Message]:
        if not self._line:
            return []
        replies, self._line.replies = self._line.replies, []
        return replies

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.thread:
            # A future of asyncio never ends if it is given StopIteration, and drops the traceback of some other errors.
            loop = asyncio.get_running_loop()
            result, error = await loop.run_in_executor(self.thread, self._outcome, method, arguments)
            if error is not None:
                raise error
            return result
        result = self.call_here(method, *arguments)
        return await result if inspect.isawaitable(result) else result

    def hang_up(self) -> None:
        if self._gateway and self._line:
            self._gateway.disconnect(self._line)
            self._line = None

    def kill(self) -> bool:
        """Ends what the instance is doing, and says whether that could be done."""
        self.hang_up()
        if isinstance(self.environment, Remote):
            self.environment.kill()
        return isinstance(self.environment, Remote)

    async def close(self) -> None:
        self.hang_up()
        if self.environment:
            await self.call("close")

    def _outcome(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, BaseException | None]:
        try:
            with watched(self.clock):
                return self.call_here(method, *arguments), None
        except BaseException as error:
            return None, error

    def call_here(self, method: str, *arguments: Any) -> Any:
        self.environment = self.environment or build_environment(self.plugin)
        if method in OPENING and self._line:
            setattr(self.environment, LLM_CHANNEL, self._line)
        member = getattr(self.environment, method)
        return member(*arguments) if callable(member) else member
