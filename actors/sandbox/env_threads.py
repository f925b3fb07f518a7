"""Chooses the thread of each instance of an environment."""

import inspect
from functools import cached_property

from counterturn.actors.sandbox.threads import DaemonThread, LoopThread
from counterturn.envs.core.protocol import Environment
from counterturn.envs.hosting.out_of_process import OutOfProcess


class EnvThreads:
    """Keeps users' code off the caller's event loop wherever that must keep a deadline or answer for a helper LLM."""

    def __init__(self, *, has_deadline: bool, has_llms: bool) -> None:
        self._has_deadline = has_deadline
        self._has_llms = has_llms
        self._loops: list[LoopThread] = []
        """New async episodes run on the last of these. Each of the others has been found blocked."""

    def thread_for(self, kind: type[Environment]) -> DaemonThread | None:
        """Returns the thread for a new instance of an environment, or None if that is to run on the caller's loop."""
        if not any(map(inspect.iscoroutinefunction, (kind.reset, kind.step))):
            if self._has_deadline:
                return DaemonThread()
            return self._only_thread if self._has_llms else None
        if not self._has_deadline or issubclass(kind, OutOfProcess):
            return None
        if not self._loops or self._loops[-1].blocked:
            self._loops.append(LoopThread())
        return self._loops[-1]

    def shutdown(self) -> None:
        """Ends the loops of async environments."""
        while self._loops:
            self._loops.pop().shutdown()

    @cached_property
    def _only_thread(self) -> DaemonThread:
        """Under a debugger, all plain methods share a thread, so that they run one at a time."""
        return DaemonThread()
