"""Runs checks in a child process, so that a hang or a crash costs one line of the report."""

import asyncio
import faulthandler
import inspect
import json
import multiprocessing
import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, RunError
from counterturn.learner.doctor.redaction import redact
from counterturn.learner.doctor.report import Failed, Skipped

IMPORT_SECONDS = 180
"""How long a worker may take to import a check. It is apart from the check's limit, since it measures the disk."""
TIDY_SECONDS = 2
EXIT_SECONDS = 10
LOG_CHARACTERS = 8000
MESSAGE_CHARACTERS = 600
START = (
    f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve(int(sys.argv[2]))"
)


class Worker:
    """A child process that calls one function at a time. It has a session of its own, which ends with it."""

    def __init__(self, variables: Mapping[str, str], log: Path) -> None:
        self._log = log
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, log.open("wb") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-c", START, json.dumps(list(map(str, sys.path))), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    async def call(self, function: str, arguments: bytes, seconds: float) -> bytes | Failed | Skipped:
        """Calls `module:function` with pickled arguments, and returns its pickled result, or why there is none."""
        try:
            self._connection.send((function, arguments, seconds))
            reply = await self._receive(IMPORT_SECONDS, "Importing the check's packages")
            if reply is None:
                reply = await self._receive(seconds, "It")
        except TimeoutError as error:
            reply = Failed(str(error))
        except (EOFError, OSError):
            reply = Failed(f"Its process {await self._ending()}.")
        if isinstance(reply, Failed):
            log = redact(self._log.read_text(errors="replace"))[-LOG_CHARACTERS:]
            return Failed(redact(str(reply))[:MESSAGE_CHARACTERS], reply.remedy, log)
        result: bytes | Skipped = reply
        return result

    async def stop(self) -> None:
        """Ends the process and all that it has started, and waits until they have let go of their devices."""
        # Python's resource tracker outlives SIGTERM, and removes the shared memory of the others once they have gone.
        for number, seconds in ((signal.SIGTERM, TIDY_SECONDS), (signal.SIGKILL, EXIT_SECONDS)):
            deadline = time.monotonic() + seconds  # A process that is stuck in a driver cannot even be killed.
            while self._signal(number) and time.monotonic() < deadline:
                await asyncio.sleep(0.02)

    def _signal(self, number: int) -> bool:
        """Signals the live processes of the session, in which Ray's have groups of their own. Says if there are any."""
        found = self._process.poll() is None
        self._process.send_signal(number)
        for file in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, ValueError):
                state, _, _, session, *_ = file.read_bytes().rpartition(b")")[2].split()
                if int(session) == self._process.pid and state != b"Z":
                    os.kill(int(file.parent.name), number)
                    found = True
        return found

    async def _receive(self, seconds: float, what: str) -> Any:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor := self._connection.fileno(), readable.set)
        try:
            await asyncio.wait_for(readable.wait(), seconds)
        except TimeoutError:
            raise TimeoutError(f"{what} did not end within {seconds:g} s.") from None
        finally:
            loop.remove_reader(descriptor)
        os.set_blocking(descriptor, True)  # uvloop, which Ray's actors use, has made it non-blocking.
        return self._connection.recv()

    async def _ending(self) -> str:
        try:
            code = await asyncio.to_thread(self._process.wait, EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"ended with exit code {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"


def serve(descriptor: int) -> None:
    """Answers a `Worker`'s calls. Coroutines all run in one event loop, so that an engine can outlast a call."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    connection = Connection(descriptor)
    calls: queue.SimpleQueue[tuple[str, bytes, float]] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                calls.put(connection.recv())
        os.killpg(os.getpid(), signal.SIGKILL)  # The parent has gone, perhaps in the middle of a check.

    threading.Thread(target=listen, daemon=True).start()
    runner = asyncio.Runner()
    while True:
        name, packed, seconds = calls.get()
        try:
            function, arguments = pkgutil.resolve_name(name), pickle.loads(packed)
            connection.send(None)
            faulthandler.dump_traceback_later(0.9 * seconds)  # The log then says where a check hung.
            result = function(*arguments)
            connection.send(pickle.dumps(runner.run(result) if inspect.iscoroutine(result) else result))
        except Skipped as reason:
            connection.send(reason)
        except Exception as error:
            traceback.print_exc()
            connection.send(as_failure(error))
        faulthandler.cancel_dump_traceback_later()


def as_failure(error: Exception) -> Failed:
    """Returns any error as a failed check, on one row. An error that is not Counterturn's own is named by its class."""
    if isinstance(error, Failed):
        return error
    kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
    return Failed(kind + " ".join(str(error).split()))
