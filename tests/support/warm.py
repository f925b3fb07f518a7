"""A Python that has already imported what a trainer does. Importing is most of a short run's work, in each process.

A server imports once, and forks for each command and each of its Ray actors. The process that a test or Ray starts only
stands in for the fork: it passes on its arguments, variables, folder, streams, namespaces and signals, and gives back
the exit code. The fork is not its child, so a test of process trees asks `ray_run`, and one of imports or of system
calls takes a plain Python.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

CLI = ("-c", "from counterturn.cluster.cli import main; main()")
IMPORTED = ("counterturn.cluster.trainer", "transformers.models.llama.modeling_llama", "pandas", "ray")
"""pyarrow imports pandas at its first use."""
KILL = signal.SIGUSR1
"""Ends a plain Python as SIGKILL does. A stand-in sends SIGKILL in its place, and so ends only after its fork."""
NAMESPACES = [f"/proc/self/ns/{kind}" for kind in ("pid", "net", "uts", "mnt") if sys.platform == "linux"]


def warm(*arguments):
    """The command that does what `python ARGUMENT...` does: by default, the command line."""
    _server()
    return [*_python(f"{home()}/socket"), *(arguments or CLI)]


@functools.cache
def home():
    """The folder that a stand-in must see."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder.name


def ray_run():
    """The one fork that has started a Ray, and the name of each live process: Ray's own, and the actors."""
    import psutil

    processes = psutil.Process(_server().pid).children(recursive=True)
    named = {own: own.info["name"] for own in psutil.process_iter(["name"]) if own in processes}
    (trainer,) = (own.parent() for own, name in named.items() if name == "raylet")
    return trainer, named


def freeze():
    """Spares the collector all that is imported. Triton, which comes with vLLM, reports what is left at exit."""
    gc.freeze()
    if "triton" in sys.modules:
        atexit.register(gc.unfreeze)


def _python(address):
    return [sys.executable, "-IS", __file__, address]


@functools.cache
def _server():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{home()}/socket")
        listener.listen()
        streams = {"stdin": listener, "stdout": subprocess.PIPE}
        server = subprocess.Popen([sys.executable, "-Pu", __file__], **streams, start_new_session=True)
    atexit.register(lambda: server.stdout.close())
    return server


def _stand_in(address, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2, *(os.open(own, os.O_RDONLY) for own in NAMESPACES)])
    connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109

    def pass_on(number, _):
        with suppress(ConnectionError):  # The fork has just ended.
            connection.sendall(bytes([signal.SIGKILL if number == KILL else number]))

    for number in (signal.SIGINT, signal.SIGTERM, KILL):
        signal.signal(number, pass_on)
    code = int(connection.recv(8))
    sys.exit(code if code >= 0 else 128 - code)


def _serve():
    """Returns in a fork for each caller. The server ends when nobody holds the other end of its standard output."""
    from counterturn.actors.process import THREADS, collect_rarely
    from counterturn.cluster.local_ray import loopback_only

    os.environ.update(THREADS | loopback_only())
    collect_rarely()
    for name in IMPORTED:
        importlib.import_module(name)
    freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as listener:
        while 1 not in select.select([listener, 1], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection, listener.getsockname()
            connection.close()
    os._exit(0)


def _watch(pid, connection, signals):
    """The fork gets its stand-in's signals, and dies with it."""

    def deliver():
        with suppress(ProcessLookupError):
            while number := signals.read(1):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)

    try:
        threading.Thread(target=deliver).start()
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "Cannot enter a stand-in's namespace")


def _fork_into(namespaces):
    """That of processes is entered by the parent, for its next child. It can start no thread until it is back."""
    others = {path: own for path, own in namespaces if not os.path.samestat(os.fstat(own), os.stat(path))}  # noqa: PTH116
    if processes := others.pop("/proc/self/ns/pid", None):
        back = os.open("/proc/self/ns/pid", os.O_RDONLY)
        _enter(processes)
    if not (pid := os.fork()):
        for own in others.values():
            _enter(own)
    elif processes:
        _enter(back)
    return pid


def _prepare_ray(python):
    """Ray reads its variables again, and starts forks for its actors, their launcher and its reader of logs."""
    import ray

    importlib.reload(ray._private.ray_constants)
    ray._raylet.Config.initialize("")
    os.environ["RAY_RUNTIME_ENV_HOOK"] = "warm_actors.hook"
    sys.modules["warm_actors"] = hooks = type(sys)("warm_actors")
    hooks.hook = lambda settings: settings | {"py_executable": shlex.join(python)}
    start, flag = ray._private.services.start_ray_process, "--python_worker_command="

    def start_warm(command, kind, *more, **options):
        if kind == "log_monitor":
            command = [*python, *command[2:]]  # After `python -u`.
        command = [own.replace(flag + sys.executable, flag + subprocess.list2cmdline(python)) for own in command]
        return start(command, kind, *more, **options)

    ray._private.services.start_ray_process = start_warm


def _become(connection, address):
    files = socket.recv_fds(connection, 1, 3 + len(NAMESPACES))[1]
    with connection, connection.makefile("rb") as rest:
        arguments, variables, folder = json.loads(rest.readline())
        if pid := _fork_into(zip(NAMESPACES, files[3:], strict=True)):
            _watch(pid, connection, rest)
    for number, stream in enumerate(files[:3]):
        os.dup2(stream, number)
    for own in files:
        os.close(own)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    _prepare_ray(_python(address))
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules["numpy"].random.seed()  # Or all forks would draw alike, which would hide a missing seed.
    sys.modules["torch"].seed()

    sys.argv = arguments[1:] if arguments[0] in ("-c", "-m") else arguments
    if arguments[0] == "-c":
        exec(arguments[1], {"__name__": "__main__"})
    elif arguments[0] == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _stand_in(*sys.argv[1:]) if sys.argv[1:] else _become(*_serve())
