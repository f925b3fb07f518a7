"""Runs the command line, in this process or in one of its own."""

import contextlib
import io
import json
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
from safetensors.torch import load_file

from counterturn.cluster.cli.main import main
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.data.store import read_episodes

from support.stand_in import KILL
from support.warm import CLI, warm

COMMAND = [sys.executable, *CLI]
SIZES = ["steps=2", "rollout.groups=3", "rollout.group_size=4", "rollout.max_turns=3", "eval.episodes=8"]
TERSE = Path(__file__).with_name("terse")
SMALL = [*SIZES, f"model.path={TERSE}", "sampling.max_tokens=8"]
"""For the tests that need a run, and not the starter policy."""
TIMED = ("_seconds", "_per_second", "_idle_share", "mfu")
"""How the names of the metrics end that depend on the clock."""
GAMES = Path(__file__).with_name("games.py")


@dataclass
class Result:
    code: int
    out: str
    err: str

    def lines(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def json(self):
        (line,) = self.lines()
        return line


def here(*arguments):
    """For commands that start no Ray. Drawing curve.png is slow, and left to Ray's runs."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    with (
        mock.patch.object(sys, "argv", ["counterturn", *map(str, arguments)]),
        mock.patch("counterturn.cluster.training.run.draw_curves"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            code = exit.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return Result(code, out.getvalue(), err.getvalue())


def apart(*arguments, command=COMMAND, **options):
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=1200, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def forked(*arguments, vllm=False, **options):
    """As `apart`, in a third of the time."""
    return apart(*arguments, command=warm(vllm=vllm), **options)


def train(out, *overrides):
    """A small run of the demo, with every actor in this process."""
    return here("train", "demo", *SMALL, *overrides, "--out", out, "--debug", "--json")


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def groups(out):
    return [group for path in RunFolder(out).episode_files() for group, _ in read_episodes(path)]


def untimed(out):
    return [{key: value for key, value in line.items() if not key.endswith(TIMED)} for line in metrics(out)]


def weights(out):
    return load_file(out / "model" / "model.safetensors")


@contextlib.contextmanager
def started(log, *arguments, command=COMMAND, **options):
    """A command in the background, with both its outputs in the file `log`."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [*map(str, command), *map(str, arguments)], stdout=file, stderr=file, start_new_session=True, **options
        )
    process.log = log
    try:
        yield process
    finally:
        process.send_signal(KILL)
        process.wait(120)


def until(condition, process, seconds=600):
    """The condition's first true value, which must come while the `started` process lives."""
    deadline = time.monotonic() + seconds
    while True:
        ended = process.poll() is not None
        if value := condition():
            return value
        assert not ended and time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.1)


def survivors(processes, seconds=10):
    """The command lines of those that do not end in time. One that nobody has reaped has ended."""
    deadline, alive = time.monotonic() + seconds, list(processes)
    while alive and time.monotonic() < deadline:
        alive = [own for own in psutil.wait_procs(alive, timeout=0.2)[1] if not _is_zombie(own)]
    return [own.cmdline() for own in alive]


def _is_zombie(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
