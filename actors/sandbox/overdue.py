"""Holds a call of an environment to `rollout.step_deadline`, and finds where a call that passes it stands."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from counterturn.actors.sandbox.env_instance import EnvCall, EnvInstance
from counterturn.actors.sandbox.threads import LoopThread
from counterturn.envs.core.errors import RunError
from counterturn.envs.hosting.out_of_process import OutOfProcess
from counterturn.envs.hosting.stacks import frames_of_thread, users_places

MOST_QUEUED_SHARE = 0.1
"""A call that spent more of its deadline in queues, and then passed it, fails and is no forfeit."""
LEAST_LOADING_SECONDS = 60
"""The import of an agent's file has a deadline of its own, which is at least this long."""
BLOCKED_LOOP = "the event loop, which all async episodes share. Use asyncio.to_thread, or plain methods."


class Overdue(RunError):
    """A call of an environment has passed its deadline. The message names the line of the user's code."""

    def __init__(self, message: str, *, forfeits: bool = False, hung: bool = True, held_up: bool = False) -> None:
        super().__init__(message)
        self.forfeits = forfeits
        """Whether a reply can be to blame, as one that holds an endless loop is."""
        self.hung = hung
        """Whether the call may never return."""
        self.held_up = held_up
        """Whether another episode's call has blocked the loop that it runs on."""


@asynccontextmanager
async def within(seconds: float | None, instance: EnvInstance, call: EnvCall) -> AsyncIterator[asyncio.Timeout]:
    """Raises `Overdue` if the block, which runs a call on an instance, takes too long. It yields the timeout."""
    if call.method != "leave" and isinstance(instance.thread, LoopThread) and instance.thread.blocked:
        raise await _examine(instance, f"The environment's {call.method} cannot run.", 0)
    if call.method == "reset":
        await _load(instance, seconds)
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield deadline
    except Exception:
        if not deadline.expired():
            raise
        late = f"The environment's {call.method} took more than rollout.step_deadline={seconds} s."
        raise await _examine(instance, late, seconds or 0) from None


async def _load(instance: EnvInstance, seconds: float | None) -> None:
    """Waits for the import of an agent's file, which has a deadline of its own."""
    limit = seconds and max(seconds, LEAST_LOADING_SECONDS)
    try:
        async with asyncio.timeout(limit) as deadline:
            await instance.load()
    except Exception:
        if not deadline.expired():
            raise
        late = f"Importing the agent's file took more than {limit:g} s. Raise rollout.step_deadline if it needs to."
        raise await _examine(instance, late, seconds or 0) from None


async def _examine(instance: EnvInstance, late: str, seconds: float) -> Overdue:
    """Returns the error for a call that was cancelled at its deadline. A reply is not to blame for others' delays."""
    if role := instance.stood.role:
        return Overdue(f"{late} It was waiting for llm.{role}.", hung=False)
    forfeits = instance.clock.seconds <= MOST_QUEUED_SHARE * seconds
    environment, thread = instance.environment, instance.thread
    if isinstance(environment, OutOfProcess):
        place = await environment.whereabouts()
        forfeits = forfeits and not environment.missed_reply
    elif isinstance(thread, LoopThread) and await thread.probe():
        frames = frames_of_thread(thread.thread.ident)
        in_its_task = instance.task is not None and asyncio.current_task(thread.loop) is instance.task
        in_its_method = environment is not None and any(frame.f_locals.get("self") is environment for frame in frames)
        place = f"blocks {BLOCKED_LOOP} {users_places([frames])}"
        if not (in_its_task or in_its_method):
            return Overdue(f"{late} Another call {place}".strip(), held_up=True)
        place = f"It {place}"
    elif isinstance(thread, LoopThread):
        place = users_places([instance.stood.frames])
    else:
        place = users_places([frames_of_thread(thread.thread.ident)]) if thread else ""
    return Overdue(f"{late} {place}".strip(), forfeits=forfeits)
