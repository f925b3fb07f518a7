"""Reads a jail's output until it ends or reaches a limit."""

import os
import selectors
import subprocess
import time
from dataclasses import dataclass
from typing import Literal

from counterturn.envs.jail.entry import STARTED
from counterturn.envs.jail.usage import children, files, usage
from counterturn.envs.jail.view import SCRATCH

Limit = Literal["time", "memory", "processes", "output", "files"]

INTERVAL = 0.05
"""The seconds between two checks of a jail's usage."""
START_SECONDS = 120.0
LONGEST_WAIT = 200.0
"""After this many seconds, waiting for a disk or a core does count. A program can keep itself waiting for a disk."""
MOST_FILES = 10_000


@dataclass(frozen=True, kw_only=True)
class JailLimits:
    """Holds the resource limits of one jailed run."""

    seconds: float = 10.0
    """The processor time plus the time asleep. Waiting for a core, a disk or a free jail is not counted."""
    memory: int = 2**30
    """The bytes of memory, over all processes."""
    threads: int = 512
    """The threads, over all processes of a program. Python alone has one."""
    output: int = 2**20
    """The bytes of output, over both streams."""
    scratch: int = 2**26
    """The bytes that the scratch folder can hold."""


class Watch:
    """Collects a running jail's output, and checks its usage against the limits. The caller ends the process."""

    def __init__(self, process: subprocess.Popen[bytes], limits: JailLimits, jailed: bool) -> None:
        self._process = process
        self._limits = limits
        self._jailed = jailed
        self.out, self.err = bytearray(), bytearray()
        self._asleep = 0.0
        self._began = self._looked = time.monotonic()

    @property
    def started(self) -> bool:
        """Returns whether the jail got as far as calling the script."""
        return self.out.startswith(STARTED)

    def until_end(self) -> Limit | None:
        """Reads output until the process ends or reaches a limit. Returns that limit, or None."""
        assert self._process.stdout and self._process.stderr
        with selectors.PollSelector() as streams:
            streams.register(self._process.stdout, selectors.EVENT_READ, self.out)
            streams.register(self._process.stderr, selectors.EVENT_READ, self.err)
            while True:
                ended = self._process.poll() is not None
                ready = streams.select(INTERVAL if streams.get_map() and not ended else 0.001)
                for stream, _ in ready:
                    stream.data.extend(chunk := os.read(stream.fd, 2**16))
                    if not chunk:
                        streams.unregister(stream.fileobj)
                if len(self.out) + len(self.err) > self._limits.output + len(STARTED):
                    return "output"
                if ended and not ready:
                    return None
                if not ended and time.monotonic() - self._looked >= INTERVAL and (limit := self._look()):
                    return limit

    def _look(self) -> Limit | None:
        now = time.monotonic()
        # A long gap means that this thread was kept waiting, and says nothing of what the jail did meanwhile.
        gap = min(now - self._looked, 2 * INTERVAL)
        self._looked = now
        if not self.started:
            return "time" if now - self._began > START_SECONDS else None
        used = usage(self._process.pid)
        self._asleep += 0 if used.working else gap
        if (
            used.seconds + self._asleep > self._limits.seconds
            or now - self._began > LONGEST_WAIT + self._limits.seconds
        ):
            return "time"
        if used.memory > self._limits.memory:
            return "memory"
        if used.threads > self._limits.threads:
            return "processes"
        if self._jailed and any(files(first, SCRATCH) > MOST_FILES for first in children(self._process.pid)):
            return "files"
        return None
