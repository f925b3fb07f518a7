"""Starts an agent's processes from a sandbox, and hears how they end.

Each episode has a process of its own, whose clients can reach that episode's endpoint only. So a call is never credited
to another episode, whichever thread or subprocess makes it, and an agent that blocks or crashes stops no other.
"""

import asyncio
import json
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from counterturn.envs.agent.process.descendants import kill_descendants, kill_group
from counterturn.envs.agent.process.episode import Job
from counterturn.envs.agent.process.fork_server import Setup
from counterturn.envs.agent.process.tether import ENDING_SECONDS, NUDGE, WHERE, decoded
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.reads import Reads, note_reads
from counterturn.envs.hosting.plain import MOST_CHARACTERS
from counterturn.envs.hosting.remote import boot_command, raise_reported

SERVER = "counterturn.envs.agent.process.fork_server"
BOOT = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {SERVER} as it; it.serve(int(sys.argv[2]))"
"""Starts the fork server under this interpreter, where it finds the same packages as the sandbox does."""
FORKABLE = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"}
"""A fork hangs in a native thread pool that its parent has used, and macOS aborts one unless it is told not to."""
ANSWERING_SECONDS = 5


@dataclass(frozen=True)
class Source:
    """Says what a fork server runs. The instances of a process that agree on this share one."""

    python: str
    file: str
    function: str = field(compare=False)
    """It only tells the server whether to preload a client."""
    reimport: bool | None
    trial: bool = field(default=False, compare=False)
    """Whether other providers' keys are withheld. Such a server is not shared."""


class _Tethered(ABC):
    """Holds what a process has said on its tether."""

    def __init__(self) -> None:
        self.pid = 0
        self.reads = Reads()
        self._place = ""

    def _hear(self, message: dict[str, Any]) -> None:
        self.pid = message.get("pid", self.pid)
        self.reads.add(Reads(*map(set, message.get("reads", ()))))
        self._place = message.get("where") or self._place

    @abstractmethod
    def _send(self, data: bytes) -> None:
        """Writes to the tether."""

    async def whereabouts(self) -> str:
        """Returns a sentence that says what the process is doing, or "" if it does not answer."""
        self._place = ""
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(ANSWERING_SECONDS):
                while not self._place:
                    if self.pid:
                        self._send(WHERE)
                        os.kill(self.pid, NUDGE)
                    await asyncio.sleep(0.1)
        return self._place


class ForkServer(_Tethered):
    """Owns a fork server's process, which lives until its last user has released it."""

    _shared: ClassVar[dict[Source, "ForkServer"]] = {}
    _sharing = threading.Lock()

    @classmethod
    def acquire(cls, source: Source) -> "ForkServer":
        """Returns the fork server for a source, and starts it if none is running."""
        with cls._sharing:
            if not ((server := cls._shared.get(source)) and server.alive):
                server = cls(source)
                if not source.trial:
                    cls._shared[source] = server
            server._users += 1
            return server

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.secret = secrets.token_hex(16)
        self._users = 0
        self._source = source
        self._loaded: Future[dict[str, Any]] = _promise()
        self._ended: Future[None] = _promise()
        self.alive = True
        self._tether, tether = socket.socketpair()
        self._requests, requests = socket.socketpair()
        with tether, requests:
            setup = Setup(
                file=source.file,
                function=source.function,
                reimport=source.reimport,
                trial=source.trial,
                secret=self.secret,
                requests=requests.fileno(),
            )
            self._tether.sendall(pickle.dumps(setup))
            own = [sys.executable, "-P", "-c", BOOT, json.dumps(list(map(str, sys.path)))]
            command = [*(boot_command(source.python, SERVER) if source.python else own), str(tether.fileno())]
            try:
                self._process = subprocess.Popen(
                    command,
                    stdout=2,
                    env=os.environ | (FORKABLE if source.file else {}),
                    pass_fds=[tether.fileno(), requests.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                self._tether.close()
                self._requests.close()
                raise InputError(f"Cannot run env.python={command[0]}: {error.strerror}.") from error
        threading.Thread(target=self._listen, daemon=True).start()

    async def loaded(self) -> str:
        """Waits for the import of the agent's file, and returns what that has left which forks cannot share."""
        report = await asyncio.wrap_future(self._loaded)
        raise_reported(report)
        note_reads(self.reads)
        return str(report["left"])

    async def fork(self, job: Job) -> "AgentProcess":
        """Starts an episode's process."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # If the server has died, `ours` shows that by its end.
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=4 * MOST_CHARACTERS)
        writer.write(pickle.dumps(job))
        return AgentProcess(reader, writer)

    async def release(self) -> None:
        """Gives the server up. The last user ends it."""
        with self._sharing:
            self._users -= 1
            if self._users:
                return
            self.alive = False
        with suppress(OSError):
            self._tether.shutdown(socket.SHUT_WR)
        try:
            await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=ENDING_SECONDS + 1)
        finally:
            if not self._ended.done():
                _kill(self._process.pid)
            self._requests.close()

    def _send(self, data: bytes) -> None:
        self._tether.sendall(data)

    def _listen(self) -> None:
        with suppress(OSError), self._tether, self._tether.makefile("rb") as lines:
            for message in map(decoded, lines):
                self._hear(message)
                if "loaded" in message and not self._loaded.done():
                    self.alive = self.alive and "error" not in message["loaded"]
                    self._loaded.set_result(message["loaded"])
        self.alive = False
        kill_group(self._process.pid)
        code = self._process.wait()
        if not self._loaded.done():
            self._loaded.set_result(_death(f"The process that imports {self._source.file or 'Counterturn'}", code))
        self._ended.set_result(None)


class AgentProcess(_Tethered):
    """Owns the process of one episode."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__()
        self._writer = writer
        self.ended = asyncio.create_task(self._listen(reader))
        """Gives the process's report: its `result`, or its `error` as `raise_reported` reads it."""

    async def stop(self) -> None:
        """Cancels the agent if it still runs, and ends its process with all that it has started."""
        try:
            if not self.ended.done():
                with suppress(OSError):
                    self._writer.write_eof()
                await asyncio.wait([self.ended], timeout=ENDING_SECONDS + 0.5)
        finally:
            if self.ended.cancel() and self.pid:
                _kill(self.pid)
            self._writer.transport.abort()
        await asyncio.wait([self.ended])
        note_reads(self.reads)

    def _send(self, data: bytes) -> None:
        self._writer.write(data)

    async def _listen(self, reader: asyncio.StreamReader) -> dict[str, Any]:
        with suppress(OSError):
            async for line in reader:
                self._hear(message := decoded(line))
                if "ended" in message:
                    return dict(message["ended"])
                if "exit" in message:
                    return _death("The agent's process", message["exit"])
        return _death("The agent's process", -signal.SIGKILL)


def _death(subject: str, code: int) -> dict[str, Any]:
    """Returns the report for a process that gave none. Two signals come from outside, and the rest is its own doing."""
    if code in (-signal.SIGKILL, -signal.SIGTERM):
        return {"error": f"{subject} was killed, perhaps for lack of memory.", "kind": "EnvironmentKilled"}
    how = f"exited with code {code}" if code >= 0 else f"ended on signal {-code} ({signal.strsignal(-code)})"
    return {"error": f"{subject} {how}.", "kind": "EnvironmentCrash"}


def _kill(process: int) -> None:
    kill_descendants(process)
    kill_group(process)


def _promise() -> Future[Any]:
    """Returns a future that stays pending when one of those who wait for it is cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
