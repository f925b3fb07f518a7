"""Ties an agent's process to the sandbox that started it, through a socket."""

import asyncio
import json
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from counterturn.envs.agent.process.descendants import end_descendants, kill_group
from counterturn.envs.hosting.stacks import frames_of_task, frames_of_thread, users_places

ENDING_SECONDS = 2
"""How long an agent that is stopped may take to clean up."""
NUDGE = signal.SIGURG
"""Makes the main thread look up from what it does. Nothing else sends it, and it harms no process that ignores it."""
WHERE = b"?"


def encoded(**message: Any) -> bytes:
    """Returns a message to the sandbox. It begins a new line, in case the sender of the last one died halfway."""
    return b"\n" + json.dumps(message).encode() + b"\n"


def decoded(line: bytes) -> dict[str, Any]:
    """Returns the message on a line, which is empty if there is none."""
    with suppress(ValueError):
        return dict(json.loads(line))
    return {}


def end_process() -> NoReturn:
    """Kills this process, with all that it has started."""
    try:
        end_descendants()
        kill_group(os.getpid())
    finally:
        os._exit(1)


class Tether:
    """Owns a process's end of the socket, on which the sandbox sends one pickled `job` and then only `WHERE`.

    When the sandbox closes its end, or dies, `stop` is called on the main thread, and the process is killed
    `ENDING_SECONDS` later at the latest. A thread does that, so it holds whatever the user's code is doing.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._stopping = False
        with connection.makefile("rb") as file:
            self.job: Any = pickle.load(file)
        self.stop: Callable[[], object] = _cancel
        self.before_stop: Callable[[], object] = lambda: None
        self.describe: Callable[[], str] = self._places
        """Returns a sentence that says what the process is doing."""
        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop whose waiting tasks count as something that the process is doing."""

    def listen(self) -> None:
        """Begins to answer the sandbox, and tells it the id of this process."""
        signal.signal(NUDGE, self._nudged)
        threading.Thread(target=self._listen, daemon=True).start()
        self.send(pid=os.getpid())

    def send(self, **message: Any) -> None:
        """Sends a message to the sandbox, if that is still there."""
        with self._sending, suppress(OSError):
            self._connection.sendall(encoded(**message))

    def close(self) -> None:
        """Closes a fork's copy of its parent's socket."""
        os.close(self._connection.detach())

    def _listen(self) -> None:
        try:
            with suppress(OSError):
                while self._connection.recv(1):
                    self.send(where=self.describe())
            self.before_stop()
            self._stopping = True
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)
            time.sleep(ENDING_SECONDS)
        finally:
            end_process()

    def _nudged(self, number: int, frame: FrameType | None) -> None:
        """Stops the work if that is due. Otherwise it answers for the thread, which a regular expression can starve."""
        if self._stopping:
            self._stopping = False
            self.stop()
        elif not self._sending.locked():
            self.send(where=self.describe())

    def _places(self) -> str:
        stacks = [frames_of_thread(thread) for thread in sys._current_frames()]
        stacks += map(frames_of_task, asyncio.all_tasks(self.loop) if self.loop else ())
        return users_places(stacks)


def _cancel() -> None:
    raise asyncio.CancelledError
