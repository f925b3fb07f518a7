"""Runs the command line, in this process or in one of its own."""

import contextlib
import io
import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from counterturn.cluster.cli import main

COMMAND = [sys.executable, "-c", "from counterturn.cluster.cli import main; main()"]
SMALL = ["steps=2", "rollout.groups=3", "rollout.group_size=4", "eval.episodes=8"]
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
    """For commands that start no Ray."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["counterturn", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            code = exit.code
    return Result(code, out.getvalue(), err.getvalue())


def apart(*arguments, command=COMMAND, **options):
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=1200, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def train(out, *overrides):
    """A small run of the demo, with every actor in this process."""
    return here("train", "demo", *SMALL, *overrides, "--out", out, "--debug", "--json")


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
