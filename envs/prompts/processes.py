"""Runs reward functions in subprocesses that the instances of a sandbox share.

A function has the main thread there, which `signal.alarm` and so `math_verify` need. One that hangs can be killed.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.faults import EnvironmentCrash
from counterturn.envs.core.reads import note_reads
from counterturn.envs.core.waiting import queued, waiting
from counterturn.envs.hosting.plugins import PROMPTS
from counterturn.envs.hosting.remote import Remote
from counterturn.envs.hosting.user_code import current_folder

_SHARING = threading.Lock()
_POOLS: dict[str, "RewardProcesses"] = {}


class RewardProcesses:
    """Owns up to `env.reward_processes` subprocesses, each started when none is idle. Any thread may call it."""

    def __init__(self, options: dict[str, Any], columns: list[str], has_truth: bool) -> None:
        self._options = options
        self._loading = (str(current_folder()), columns, has_truth)
        self._places = threading.Semaphore(options["reward_processes"])
        self._starting = threading.Lock()
        self._idle: list[Remote] = []
        self._all: set[Remote] = set()
        self._users = 0
        self._loaded = False

    @classmethod
    @contextmanager
    def shared(cls, options: dict[str, Any], columns: list[str], has_truth: bool) -> Iterator["RewardProcesses"]:
        """Yields the pool of the instances that have these keys. Its processes end when the last of them leaves."""
        with _SHARING:
            pool = _POOLS.setdefault(key := repr(options), cls(options, columns, has_truth))
            pool._users += 1
        try:
            yield pool
        finally:
            with _SHARING:
                pool._users -= 1
                ended = [] if pool._users else list(_POOLS.pop(key)._all)
            for process in ended:
                pool._end(process)

    def require_loadable(self) -> None:
        """Raises whatever loading the functions raises, unless they have been loaded before."""
        with queued(self._starting):
            if not self._loaded:
                self._idle.append(self._start())
                self._loaded = True

    def score(self, *arguments: Any) -> Any:
        """Returns what `Prompts.score_here` returns in a subprocess, which is killed after `env.reward_timeout`."""
        with queued(self._places):
            process = self._take()
            expired = threading.Event()

            def expire() -> None:
                expired.set()
                process.kill()

            timer = threading.Timer(self._options["reward_timeout"], expire)
            timer.daemon = True
            timer.start()
            try:
                return process.call("score_here", *arguments)
            except Exception:
                if expired.is_set():
                    raise EnvironmentCrash(
                        f"It took more than env.reward_timeout={self._options['reward_timeout']} s."
                    ) from None
                raise
            except BaseException:  # After an interrupt, its answer would be taken for that of the next call.
                expire()
                raise
            finally:
                timer.cancel()
                timer.join()
                self._idle.append(process)

    def _take(self) -> Remote:
        """Returns an idle process that still answers, or else a new one."""
        with suppress(IndexError):
            while True:
                process = self._idle.pop()
                with suppress(Exception):
                    process.call("replay_safe")
                    return process
                self._end(process)
        try:
            return self._start()
        except (InputError, EnvironmentCrash) as error:  # No reply is to blame, so none must be forfeited.
            raise RunError(f"The reward functions cannot be loaded.\n{error}") from None

    def _start(self) -> Remote:
        self._all.add(process := Remote(sys.executable, PROMPTS, self._options))
        try:
            with waiting():
                process.call("load_here", *self._loading)
            note_reads(process.recorded_reads())
        except BaseException:
            self._end(process)
            raise
        return process

    def _end(self, process: Remote) -> None:
        self._all.discard(process)
        process.kill()
        process.close()
