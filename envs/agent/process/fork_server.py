"""Imports an agent's file once, and then forks a process for each episode, which so starts in milliseconds."""

import atexit
import importlib.util
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from counterturn.envs.agent.process.addresses import (
    base_url,
    noting_withheld_keys,
    point_clients_at,
    refuse_strays,
    withhold_other_keys,
)
from counterturn.envs.agent.process.descendants import adopt_orphans, children_by_parent, end_orphans, kill_group
from counterturn.envs.agent.process.episode import Origin, listed, play
from counterturn.envs.agent.process.function import takes_client, tls
from counterturn.envs.agent.process.inheritance import Inheritance
from counterturn.envs.agent.process.preloading import Preloader
from counterturn.envs.agent.process.tether import Tether, encoded, end_process
from counterturn.envs.core.reads import RECORDING, start_recording
from counterturn.envs.hosting.child import error_report
from counterturn.envs.hosting.user_code import import_file
from counterturn.envs.hosting.writes import VARIABLE, report_writes

REAPING_SECONDS = 0.05
TIDY = 93
"""The exit code of an episode's process that has ended its descendants, so that none need be looked for."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Says what a fork server is to import."""

    file: str
    """The agent's file, which is empty for a command."""
    function: str
    reimport: bool | None
    trial: bool
    secret: str
    """The secret in the URL of the clients that are made at import."""
    requests: int
    """The descriptor of the socket on which each episode's own socket arrives."""


def serve(descriptor: int) -> NoReturn:
    """Runs the fork server until its sandbox lets go of it. `descriptor` is that of its tether."""
    tether = None
    try:
        os.set_inheritable(descriptor, False)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The sandbox's own settings would reach every episode.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        adopt_orphans()
        tether = Tether(socket.socket(fileno=descriptor))
        tether.listen()
        _ForkServer(tether).run()
    except BaseException as error:
        if tether:
            tether.send(loaded=noting_withheld_keys(error_report(error)))
    finally:
        end_process()


class _ForkServer:
    """Owns the episodes' processes, and keeps a copy of each one's socket, to report there how it died."""

    def __init__(self, tether: Tether) -> None:
        self._tether = tether
        self._setup: Setup = tether.job
        os.set_inheritable(self._setup.requests, False)
        self._requests = socket.socket(fileno=self._setup.requests)
        self._strays = refuse_strays()
        self._episodes: dict[int, socket.socket] = {}
        self._preloader = Preloader()
        self._inheritance = Inheritance()

    def run(self) -> None:
        try:
            origin = self._load()
            self._started_at_import = children_by_parent()[os.getpid()]
            self._requests.settimeout(REAPING_SECONDS)
            while True:
                with suppress(TimeoutError):
                    _, descriptors, _, _ = socket.recv_fds(self._requests, 1, 1)
                    if not descriptors:
                        return
                    self._fork(socket.socket(fileno=descriptors[0]), origin)
                self._reap()
        finally:
            self._tether.stop = lambda: None
            atexit._run_exitfuncs()  # A normal exit would wait for the threads that the import has left.
            self._inheritance.flush()

    def _load(self) -> Origin:
        """Imports the user's file, and reports to the sandbox what that has read."""
        setup = self._setup
        port = self._strays.getsockname()[1]
        point_clients_at(base_url(port, setup.secret))
        if setup.trial:
            withhold_other_keys()
        report_writes(os.environ.get(VARIABLE))
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        sys.argv = [setup.file]  # A script that parses its arguments gets its defaults.
        reads = start_recording()
        if setup.file:
            function = getattr(import_file(Path(setup.file)), setup.function, None)
            if takes_client(function) and importlib.util.find_spec("openai"):
                importlib.import_module("openai")
                tls()
        RECORDING.set(None)
        self._preloader.preload()
        left = self._inheritance.unshareable() if setup.reimport is None else ""
        self._inheritance.settle()
        self._tether.send(reads=listed(reads), loaded={"left": left})
        return Origin(
            file=setup.file,
            port=port,
            reimports=bool(setup.reimport or left),
            inheritance=self._inheritance,
            preloader=self._preloader,
        )

    def _fork(self, connection: socket.socket, origin: Origin) -> None:
        connection.set_inheritable(False)
        connection.setblocking(True)  # The user's file may have set a default timeout.
        self._preloader.preload()
        self._inheritance.flush()
        try:
            process = os.fork()
        except OSError as error:
            with connection, suppress(OSError):
                connection.sendall(encoded(ended={"error": f"Cannot start the agent: {error}", "kind": "RunError"}))
            return
        if process:
            self._episodes[process] = connection
            return
        try:
            self._tether.close()
            for inherited in (self._requests, self._strays, *self._episodes.values()):
                inherited.close()
            play(connection, origin)
            os._exit(TIDY)
        finally:
            end_process()

    def _reap(self) -> None:
        for process in list(self._episodes):
            try:
                ended, status = os.waitpid(process, os.WNOHANG)
            except ChildProcessError:  # The user's file has a handler of its own for SIGCHLD.
                ended, status = process, 0
            if ended:
                kill_group(process)
                if (code := os.waitstatus_to_exitcode(status)) != TIDY:
                    end_orphans({*self._episodes, *self._started_at_import})
                with self._episodes.pop(process) as connection, suppress(OSError):
                    connection.send(encoded(exit=code), socket.MSG_DONTWAIT)
