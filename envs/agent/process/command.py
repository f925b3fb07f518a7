"""Runs an agent that is a command: it reads its task on standard input, and prints its result."""

import base64
import json
import shlex
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from counterturn.envs.agent.process.descendants import end_descendants, kill_group
from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.faults import EnvironmentCrash, EnvironmentKilled

LONGEST_RESULT = 2**20
"""Only so many of the last bytes of standard output are kept."""
LONGEST_ERRORS = 4000
OUTAGE = 75
"""The exit code with which a command reports a fault of the infrastructure. It is `EX_TEMPFAIL` of sysexits.h."""
GRACE_SECONDS = 1


class _Tail(threading.Thread):
    """Reads a pipe to its end, and keeps the last `size` bytes."""

    def __init__(self, pipe: Any, size: int) -> None:
        super().__init__(daemon=True)
        self._pipe = pipe
        self._size = size
        self._kept = bytearray()
        self.start()

    def run(self) -> None:
        while chunk := self._pipe.read1(2**16):
            self._kept += chunk
            del self._kept[: -self._size]

    def text(self) -> str:
        return bytes(self._kept).decode(errors="replace").strip()


class Command:
    """Owns one run of a command, which has a process group of its own and is started without a shell."""

    def __init__(self, words: Sequence[str], folder: str, task: dict[str, Any]) -> None:
        self._name = shlex.join(words)
        line = json.dumps(task, ensure_ascii=False, default=lambda value: base64.b64encode(value).decode()) + "\n"
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                words, cwd=Path(folder), stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"Cannot run env.command in {folder}: {error.filename}: {error.strerror}.") from None
        threading.Thread(target=_feed, args=(self._process.stdin, line.encode()), daemon=True).start()
        self._output = _Tail(self._process.stdout, LONGEST_RESULT)
        self._errors = _Tail(self._process.stderr, LONGEST_ERRORS)

    def describe(self) -> str:
        """Returns a sentence about the command, which is still running."""
        return f"The command `{self._name}` was still running.{self._last_errors()}"

    def result(self) -> Any:
        """Waits for the command, ends what it has left running, and returns the JSON value on its last line."""
        try:
            code = self._process.wait()
        finally:
            kill_group(self._process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
            kill_group(self._process.pid)
            end_descendants()
        for tail in (self._output, self._errors):
            tail.join(GRACE_SECONDS * 10)
        if code in (-signal.SIGKILL, -signal.SIGTERM):
            raise EnvironmentKilled(f"The command `{self._name}` was killed.{self._last_errors()}")
        if code:
            kind = RunError if code == OUTAGE else EnvironmentCrash
            how = f"exited with code {code}" if code > 0 else f"ended on signal {-code}"
            raise kind(f"The command `{self._name}` {how}.{self._last_errors()}")
        output = "\n" + self._output.text()
        last = output.rpartition("\n")[2]
        with suppress(ValueError, RecursionError):  # jq, for one, spreads an object over several lines.
            return json.loads(output[output.rfind("\n{") :] if last == "}" else last)
        raise InputError(
            f"The command `{self._name}` must print its reward on its last line, as a number or a JSON object, "
            f"and printed {repr(last[-200:]) if last else 'nothing'}.{self._last_errors()}"
        )

    def _last_errors(self) -> str:
        return f" Its standard error ends with:\n{text}" if (text := self._errors.text()) else ""


def _feed(pipe: IO[bytes], line: bytes) -> None:
    with suppress(OSError), pipe:  # A command need not read its task.
        pipe.write(line)
