"""The server behind `support.warm`. Usage: python forks.py [--vllm] PROGRAM, where PROGRAM starts a stand-in.

It listens on its standard input, and ends when nobody holds the other end of its standard output.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import itertools
import marshal
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

IMPORTED = (
    *(
        "counterturn.cluster.cli.main",
        "counterturn.cluster.api.launch",
        "pandas",
    ),  # pyarrow imports pandas at its first use.
    *("ray", "ray._common.pydantic_compat", "pydantic.v1", "ray.dashboard.agent", "ray._private.log_monitor"),
    *("ray._private.runtime_env.agent.runtime_env_agent", "ray.scripts.scripts"),
)
OF_VLLM = (
    *("vllm.v1.engine.async_llm", "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker"),
    *("vllm.model_executor.models.llama", "counterturn.actors.inference.vllm.worker_extension"),
)
AGENTS = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1", "REPORTER_UPDATE_INTERVAL_MS": "60000"}
"""Ray's agents read these on import. Without the pipe they would end, since the raylet is not their parent."""
MOST_FILES = 250
LIBC, CLONE_FS = ctypes.CDLL(None, use_errno=True), 0x200


def _warm_up(vllm):
    """It computes nothing, since a fork would not have the threads that torch then starts."""
    from counterturn.actors.rpc.process import THREADS, collect_rarely
    from counterturn.cluster.runtime.local_ray import loopback_only

    if vllm:  # It names vLLM's processes, and finds its place only while the variables are as the process got them.
        importlib.import_module("setproctitle").getproctitle()
    os.environ.update(THREADS | loopback_only() | AGENTS)
    collect_rarely()
    gc.set_threshold(20_000)
    gc.disable()
    for name in IMPORTED + OF_VLLM * vllm:
        importlib.import_module(name)

    import torch
    from ray.dashboard.utils import DashboardAgentModule, get_all_modules

    from counterturn.cluster.config.parse import MODELS
    from counterturn.cluster.monitoring.plots import draw_curves
    from counterturn.learner.model.loading import load_model, load_tokenizer

    # The first of each imports and builds much more.
    get_all_modules(DashboardAgentModule)
    load_model(str(MODELS / "starter"), torch.bfloat16)
    load_tokenizer(str(MODELS / "starter"))
    with tempfile.TemporaryDirectory() as folder:
        draw_curves([{"step": 1, "reward": 0}], ["reward"], Path(folder, "curve.png"))
    gc.collect()
    gc.freeze()
    gc.enable()


def _serve():
    """Returns in a fork for each caller. A fork gets its stand-in's signals, and dies with it."""
    listener, connections, orphans = socket.socket(fileno=os.dup(0)), {}, set()
    while 1 not in (ready := select.select([listener, 1, *connections.values()], [], [], 0.02)[0]):
        for pid, connection in list(connections.items()):
            if connection in ready:
                number = b""
                with suppress(ConnectionError):
                    number = connection.recv(1)
                os.kill(pid, number[0] if number else signal.SIGKILL)
                if not number:
                    connections.pop(pid).close()
                    orphans.add(pid)
        while (connections or orphans) and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            orphans.discard(ended[0])
            if connection := connections.pop(ended[0], None):
                with connection, suppress(ConnectionError):
                    connection.sendall(b"%d" % os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            connection, files = listener.accept()[0], []
            try:
                size, files, *_ = socket.recv_fds(connection, 8, MOST_FILES)
                numbers, namespaces, *call = marshal.loads(connection.recv(int(size), socket.MSG_WAITALL))
                pid = _fork_into(dict(zip(namespaces, files[len(numbers) :], strict=True)))
            except (OSError, ValueError, EOFError):  # The stand-in, or its host, was killed.
                connection.close()
            else:
                if not pid:
                    for own in (listener, connection, *connections.values()):
                        own.close()
                    _renumber(files, numbers)
                    return call
                connections[pid] = connection
            for own in files:
                os.close(own)
    for pid in connections:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _enter(namespace):
    if LIBC.setns(namespace, 0):
        sys.exit(f"Cannot enter a stand-in's namespace: {os.strerror(ctypes.get_errno())}")


def _fork_into(namespaces):
    """That of processes is entered by the parent, for its next child."""
    others = {path: own for path, own in namespaces.items() if not os.path.samestat(os.fstat(own), Path(path).stat())}
    pid = None
    if processes := others.pop("/proc/self/ns/pid", None):
        back = os.open("/proc/self/ns/pid", os.O_RDONLY)
        _enter(processes)
    try:
        pid = os.fork()
    finally:
        if processes:
            if pid != 0:
                _enter(back)
            os.close(back)
    if others and not pid:
        LIBC.unshare(CLONE_FS)  # A library may have started a thread, which would keep this one in its mounts.
        for own in others.values():
            _enter(own)
    return pid


def _renumber(files, numbers):
    """The first files get the numbers that they have in the stand-in."""
    moved = [fcntl.fcntl(own, fcntl.F_DUPFD, max(numbers) + 1) for own in files[: len(numbers)]]
    for own in files:
        os.close(own)
    for own, number in zip(moved, numbers, strict=True):
        os.dup2(own, number)
        os.close(own)


def _prepare_ray(python):
    """Ray reads its variables again, and starts forks for its actors, their launcher, its agents and its log reader."""
    import ray
    from ray._private.runtime_env.context import RuntimeEnvContext

    importlib.reload(ray._private.ray_constants)
    ray._raylet.Config.initialize("")
    os.environ.update(AGENTS)
    start, launch = ray._private.services.start_ray_process, RuntimeEnvContext.exec_worker

    def launch_warm(context, *arguments):
        context.py_executable = python
        launch(context, *arguments)

    def start_warm(command, kind, *more, **options):
        if kind in ("raylet", "log_monitor"):
            command = [own.replace(sys.executable, python) for own in command]
        return start(command, kind, *more, **options)

    ray._private.services.start_ray_process, RuntimeEnvContext.exec_worker = start_warm, launch_warm


def _become(python, vllm, variables, folder):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    _prepare_ray(python)
    if vllm:
        multiprocessing.set_executable(python)
    sys.path[:0] = paths = list(filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)))
    for path in paths:
        if (custom := Path(path, "sitecustomize.py")).exists():
            runpy.run_path(str(custom))
    sys.modules["numpy"].random.seed()  # Or all forks would draw alike, which would hide a missing seed.
    sys.modules["torch"].seed()


def _run(arguments):
    """As the interpreter does, less taking every module apart at the end."""
    first, *rest = itertools.dropwhile(lambda own: own.startswith("-") and own not in ("-c", "-m"), arguments)
    try:
        if first == "-c":
            sys.argv = [first, *rest[1:]]
            exec(rest[0], {"__name__": "__main__"})
        elif first == "-m":
            sys.argv = rest
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = [first, *rest]
            runpy.run_path(first, run_name="__main__")
        code = 0
    except SystemExit as exit:
        if not isinstance(code := exit.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    python, vllm = sys.argv[-1], "--vllm" in sys.argv
    _warm_up(vllm)
    arguments, variables, folder = _serve()
    _become(python, vllm, variables, folder)
    _run(arguments)
