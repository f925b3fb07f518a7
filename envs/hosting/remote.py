"""Runs an environment in a subprocess, under another interpreter."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from counterturn.envs.core.errors import HelperError, InputError, RunError, UnusableReply
from counterturn.envs.core.faults import EnvironmentCrash, EnvironmentKilled
from counterturn.envs.core.protocol import LLM_CHANNEL, Message, Split, Start, Step
from counterturn.envs.core.reads import Reads
from counterturn.envs.hosting.child import WHERE, from_json
from counterturn.envs.hosting.out_of_process import OutOfProcess
from counterturn.envs.hosting.results import start_of, step_of

BOOT = """
import sys
sys.path[:] = filter(None, sys.path)  # The current folder's files must not pass for packages.
import importlib.util, types
if sys.version_info < (3, 10):
    sys.exit("env.python needs Python 3.10 or newer.")
package = sys.modules["counterturn"] = types.ModuleType("counterturn")
package.__path__ = []
spec = importlib.util.spec_from_file_location("counterturn.envs", sys.argv[1])
package.envs = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package.envs)
importlib.import_module(sys.argv[2]).serve(int(sys.argv[3]))
"""
"""The subprocess's first code, which imports the `envs` package where Counterturn is not installed."""
ANSWERING_SECONDS = 2
ERRORS = {kind.__name__: kind for kind in (InputError, HelperError, UnusableReply, EnvironmentCrash)}


def boot_command(python: str, module: str) -> list[str]:
    """Returns the command that has another interpreter call a module's `serve`, less its last word, a descriptor."""
    return [python, "-c", BOOT, str(Path(__file__).parents[1] / "__init__.py"), module]


def raise_reported(report: dict[str, Any]) -> None:
    """Raises the error that a subprocess has reported by `child.error_report`, if it has."""
    if "error" in report:
        raise ERRORS.get(report["kind"], RunError)(report["error"])


class Remote(OutOfProcess):
    """Forwards each call to an environment in a subprocess that it owns, as a line of JSON over a socket.

    The environment is built at the first call. The methods block, and `kill` may be called from any thread.
    """

    def __init__(self, python: str, name: str, options: dict[str, Any]) -> None:
        ours, theirs = socket.socketpair()
        with theirs, ours:
            command = [*boot_command(python, "counterturn.envs.hosting.child"), str(theirs.fileno())]
            try:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True
                )
            except OSError as error:
                raise InputError(f"Cannot run env.python={python}: {error.strerror}.") from error
            self._pipe = ours.makefile("rwb")
            self._python = python
        self._unsent = {"name": name, "options": options}
        self._place: Future[str] = Future()

    @property
    def replay_safe(self) -> bool:  # type: ignore[override]
        return bool(self.call("replay_safe"))

    @property
    def reports_evidence(self) -> bool:  # type: ignore[override]
        return bool(self.call("reports_evidence"))

    def task_count(self) -> int:
        count: int = self.call("task_count")
        return count

    def tasks(self, split: Split) -> Sequence[int]:
        return list(self.call("tasks", split))

    def shows_images(self) -> bool:
        return bool(self.call("shows_images"))

    def helper_roles(self) -> Sequence[str]:
        return list(self.call("helper_roles"))

    def reset(self, task: int, seed: int) -> Start:
        self._send_channel_next()
        return start_of(self.call("reset", task, seed))

    def ranks_groups(self) -> bool:
        return bool(self.call("ranks_groups"))

    def rank(self, task: int, seed: int, conversations: list[list[Message]]) -> list[Step]:
        self._send_channel_next()
        return list(map(step_of, self.call("rank", task, seed, conversations)))

    def step(self, action: Message) -> Step:
        return step_of(self.call("step", action))

    def cut_short(self) -> Step:
        return step_of(self.call("cut_short"))

    def lowest_reward(self) -> float:
        return float(self.call("lowest_reward"))

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        return str(self.call("demonstrate", messages, seed))

    def gold_answer(self) -> str:
        return str(self.call("gold_answer"))

    def snapshot(self) -> Any:
        return self.call("snapshot")

    def restore(self, snapshot: Any) -> None:
        self.call("restore", snapshot)

    def key_types(self) -> dict[str, tuple[str, str]]:
        """Returns the names of each key's type and of its items' type, each empty unless it is in `child.PLAIN`.

        It must be the first call. It imports the class and builds no instance, so only `close` may follow.
        """
        return {key: (kind, items) for key, (kind, items) in self.call("keys").items()}

    def recorded_reads(self) -> Reads:
        """Returns the paths that the subprocess has used, from its start until its first `step`."""
        return Reads(*map(set, self.call("reads")))

    async def whereabouts(self) -> str:
        """Asks which line a call that is under way stands at. Any thread's loop may ask, once."""
        with suppress(OSError, ValueError):
            self._pipe.write(WHERE)
            self._pipe.flush()
        answered, _ = await asyncio.wait([asyncio.wrap_future(self._place)], timeout=ANSWERING_SECONDS)
        return answered.pop().result() if answered else ""

    def close(self) -> None:
        processes = self._descendants()
        try:
            if self._process.poll() is None and "name" not in self._unsent:
                self.call("close")
        finally:
            self.kill(processes)
            with suppress(OSError):
                self._pipe.close()

    def kill(self, known: Sequence[psutil.Process] = ()) -> None:
        """Kills the subprocess, every process that it started, and the `known` ones."""
        if self._process.returncode is None:
            processes = [*known, *self._descendants()]
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            self._process.wait()

    def call(self, method: str, *arguments: Any) -> Any:
        """Sends one request to `child.py` and returns its result, or raises the error that it reports."""
        request = self._unsent | {"method": method, "arguments": arguments}
        self._unsent = {}
        line = b""
        with suppress(OSError):
            self._pipe.write(json.dumps(request, default=str).encode() + b"\n")
            self._pipe.flush()
            while (line := self._pipe.readline()).startswith(b'{"where"'):
                self._place.set_result(json.loads(line)["where"])
        if not line:
            self.kill()
            # An exit or a segmentation fault is the doing of its own code. These two signals come from outside.
            killed = self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)
            message = f"The environment's process under {self._python} ended during {method}."
            raise (EnvironmentKilled if killed else EnvironmentCrash)(message)
        reply = json.loads(line, object_hook=from_json)
        raise_reported(reply)
        return reply["result"]

    def _send_channel_next(self) -> None:
        """Adds the episode's `LLMChannel` to the next request."""
        if channel := getattr(self, LLM_CHANNEL, None):
            self._unsent["line"] = {"url": channel.url, "roles": channel.roles}

    def _descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return (
                psutil.Process(self._process.pid).children(recursive=True) if self._process.returncode is None else []
            )
        return []
