"""A Python that has already imported what a trainer does. Importing is most of a short run's work, in each process.

A server (`forks.py`) imports once, and forks for each command, for each of Ray's own Python processes and actors, and
for vLLM's engines. The process that a test or Ray starts only stands in for the fork (`stand_in.py`). The fork is not
its child, so a test of process trees asks `ray_run`, and one of imports or of system calls takes a plain Python.
"""

import atexit
import functools
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from counterturn.actors.inference.vllm.engine import CPU_ENVIRONMENT, ENVIRONMENT

CLI = ("-c", "from counterturn.cluster.cli.main import main; main()")
STAND_IN = str(Path(__file__).with_name("stand_in.py"))


def warm(*arguments, vllm=False):
    """The command that does what `python ARGUMENT...` does: by default, the command line."""
    return [python(vllm), *(arguments or CLI)]


def python(vllm=False):
    """A program to use in place of `sys.executable`. With `vllm`, it has imported that too."""
    return _server(vllm).args[-1]


@functools.cache
def home():
    """The folder that a stand-in must see."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder.name


def ray_run():
    """The one fork that has started a Ray, and the name of each live process since, but the stand-ins."""
    processes = psutil.Process(_server(False).pid).children(recursive=True)
    live = (own for own in psutil.process_iter(["name", "cmdline"]) if own in processes)
    named = {own: own.info["name"] for own in live if STAND_IN not in (own.info["cmdline"] or ())}
    (trainer,) = (own.parent() for own, name in named.items() if name == "raylet")
    return trainer, {own: name for own, name in named.items() if own.create_time() >= trainer.create_time()}


@functools.cache
def _server(vllm):
    program = Path(home(), "warm-vllm" if vllm else "warm")
    stand_in = [sys.executable, "-IS", STAND_IN, f"{program}.socket"]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(stand_in)} "$@"')
    program.chmod(0o755)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(stand_in[-1])
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-Pu", Path(__file__).with_name("forks.py"), *["--vllm"] * vllm, str(program)],
            stdin=listener,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": ""} | (ENVIRONMENT | CPU_ENVIRONMENT if vllm else {}),
            start_new_session=True,
        )
    atexit.register(server.stdout.close)
    return server
