"""Starts a jail, and sees that nothing is left of it."""

import contextlib
import functools
import inspect
import json
import math
import os
import platform
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.waiting import queued
from counterturn.envs.jail import entry
from counterturn.envs.jail.syscalls import MACHINES, syscall_filter
from counterturn.envs.jail.usage import children
from counterturn.envs.jail.view import INTERPRETER, SCRATCH, mounts, variables
from counterturn.envs.jail.watch import JailLimits, Limit, Watch

PYTHON = [str(INTERPRETER), "-S", "-B", "-c", inspect.getsource(entry)]
# As process 1, the code takes every other process with it, and bubblewrap ends only when they are gone.
ISOLATION = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1"]

_lock = threading.Lock()
_slots: dict[int, threading.Semaphore] = {}


class JailError(RunError):
    """A jail did not run, through no fault of the code in it."""


@dataclass(frozen=True)
class JailResult:
    """Holds what a jailed script wrote to its two streams, and the limit that ended it."""

    out: bytes
    err: bytes
    limit: Limit | None
    """The limit that ended it, if one did."""


@dataclass(frozen=True, kw_only=True)
class Jail:
    """Runs scripts, each in a new jail. Threads may share it.

    >>> Jail().run("def main(request): print(eval(request))", "6 * 7", Limits()).out
    b'42\\n'
    """

    hidden: tuple[Path, ...] = ()
    """Files and folders that stay out of view even if they lie among the libraries."""
    at_once: int = 0
    """How many run at a time in this process; by default one for each core."""
    unjailed: bool = False
    """Runs without bubblewrap, so the code has this user's files and network."""

    def check(self, opt_out: str) -> None:
        """Refuses a machine on which no jail starts. `opt_out` is the recipe's key for `unjailed`."""
        with _lock:
            try:
                _try_once(self, os.environ.get("PATH"))
            except JailError as error:
                advice = f" Or set {opt_out}=true, which gives the policy's code your files and your network."
                raise InputError(f"{error}{'' if self.unjailed else advice}") from None

    def run(self, script: str, request: Any, limits: JailLimits, program: Sequence[Path] = ()) -> JailResult:
        """Calls the script's `main(request)`. The script is ours; the policy's code belongs in the request, as JSON.

        It stays one process with one thread, unless `program` names the files of a program that it may start.
        """
        count = self.at_once or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)
        with queued(_slots.setdefault(count, threading.Semaphore(count))), contextlib.ExitStack() as stack:
            job = {"script": script, "request": request, "rlimits": _rlimits(limits, alone=not program)}
            try:
                process = self._start(stack, json.dumps(job).encode(), limits, program)
            except OSError as error:
                raise JailError(f"The jail did not start: {error}.") from error
            with process:
                watch = Watch(process, limits, jailed=not self.unjailed)
                try:
                    limit = watch.until_end()
                finally:
                    self._end(process)
        if not watch.started:
            cause = watch.err.decode(errors="replace").strip()[-500:] or f"exit status {process.returncode}"
            raise JailError(f"The jail did not start: {cause.rstrip('.')}.")
        if process.returncode < 0 and not (limit or self.unjailed):  # No signal from inside reaches bubblewrap.
            raise JailError(f"The jail was ended from outside, by signal {-process.returncode}.")
        if process.returncode == 128 + signal.SIGSYS:
            limit = "processes"
        return JailResult(bytes(watch.out[len(entry.STARTED) :]), bytes(watch.err), limit)

    def _start(
        self, stack: contextlib.ExitStack, job: bytes, limits: JailLimits, program: Sequence[Path]
    ) -> subprocess.Popen[bytes]:
        if self.unjailed:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            command = PYTHON
            passed = []
        else:
            bubblewrap = _bubblewrap()
            rules = _file_of(stack, syscall_filter(platform.machine(), alone=not program)).fileno()
            view = mounts(limits.scratch, program, self.hidden)
            command = [bubblewrap, *ISOLATION, "--hostname", "jail", *view, "--seccomp", str(rules), *PYTHON]
            scratch = SCRATCH
            passed = [rules]
        return subprocess.Popen(
            command,
            stdin=_file_of(stack, job),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=scratch if self.unjailed else "/",
            env=variables(scratch),
            pass_fds=passed,
            start_new_session=True,
        )

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.unjailed:
                os.killpg(process.pid, signal.SIGKILL)
            elif process.returncode is None:
                os.kill((children(process.pid) or [process.pid])[0], signal.SIGKILL)


@functools.cache
def _try_once(jail: Jail, search_path: str | None) -> None:
    jail.run("def main(request): pass", None, JailLimits())


def _bubblewrap() -> str:
    if platform.system() != "Linux" or platform.machine() not in MACHINES:
        raise JailError(f"The jail for the policy's code needs Linux on {' or '.join(MACHINES)}.")
    if not Path("/proc/thread-self/children").exists():
        raise JailError("The jail for the policy's code needs a kernel with CONFIG_PROC_CHILDREN.")
    if not (found := shutil.which("bwrap")):
        raise JailError("The jail for the policy's code needs bwrap on PATH. Install it: apt-get install bubblewrap.")
    return found


def _rlimits(limits: JailLimits, alone: bool) -> dict[str, int]:
    # A core limit of 1 also stops a dump that the machine would pipe to a program.
    rlimits = {"RLIMIT_CORE": 1, "RLIMIT_CPU": math.ceil(limits.seconds) + 5, "RLIMIT_FSIZE": limits.scratch}
    if alone and platform.system() == "Linux":  # A browser reserves terabytes of addresses, so it is only watched.
        rlimits |= {"RLIMIT_AS": limits.memory, "RLIMIT_NOFILE": 64, "RLIMIT_SIGPENDING": 64}
    return rlimits


def _file_of(stack: contextlib.ExitStack, content: bytes) -> IO[bytes]:
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
