"""The typed client through which an episode calls its environment in a sandbox."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

from counterturn.actors.sandbox.env_instance import EnvCall, EnvResult, EpisodeContext
from counterturn.envs.core.protocol import Message, Start, Step

Ask = Callable[[EnvCall], Awaitable[EnvResult]]
"""Carries one call to a sandbox, or to an environment in this process, and returns its result."""


@dataclass(frozen=True)
class SandboxClient:
    """Has the methods of `Environment`, and runs them on the instance that a sandbox holds for one episode.

    `reset` and `rank` take an instance. It is given back after `rank`, `cut_short`, `leave`, or a step that is done.
    In a replay, `replies` holds the helper LLMs' recorded replies, so that they are not called again.
    """

    episode: str
    ask: Ask
    """It must raise where the result is a failure."""

    async def reset(
        self, task: int, seed: int, context: EpisodeContext, *, replies: list[Message] | None = None
    ) -> Start:
        """Starts the episode, and returns its prompt and tools."""
        return cast(Start, await self._send(EnvCall(self.episode, "reset", (task, seed), context, replies)))

    async def step(
        self, action: Message, *, usage: dict[str, int] | None = None, replies: list[Message] | None = None
    ) -> Step:
        """Plays an action, and returns the observation and reward. `usage` is described in `EnvCall`."""
        return cast(Step, await self._send(EnvCall(self.episode, "step", (action,), replies=replies, usage=usage)))

    async def cut_short(self) -> Step:
        """Ends an episode that is truncated, and returns what it earns as it stands."""
        return cast(Step, await self._send(EnvCall(self.episode, "cut_short")))

    async def leave(self) -> None:
        """Gives up the episode without calling the environment."""
        await self._send(EnvCall(self.episode, "leave"))

    async def snapshot(self) -> Any:
        """Returns the environment's state as JSON data, or None if it offers no snapshots."""
        return await self._send(EnvCall(self.episode, "snapshot"))

    async def restore(self, snapshot: Any) -> None:
        """Puts the environment back into the state of a snapshot."""
        await self._send(EnvCall(self.episode, "restore", (snapshot,)))

    async def gold_answer(self) -> str:
        """Returns the correct answer to the episode's task."""
        return cast(str, await self._send(EnvCall(self.episode, "gold_answer")))

    async def demonstrate(self, messages: list[Message], seed: int) -> str:
        """Returns the action that the environment's scripted policy takes after these messages."""
        return cast(str, await self._send(EnvCall(self.episode, "demonstrate", (messages, seed))))

    async def rank(
        self, task: int, seed: int, conversations: list[list[Message]], context: EpisodeContext
    ) -> list[Step]:
        """Has the environment compare finished conversations, and returns what each earns by that."""
        return cast(list[Step], await self._send(EnvCall(self.episode, "rank", (task, seed, conversations), context)))

    async def _send(self, call: EnvCall) -> Any:
        return (await self.ask(call)).result
