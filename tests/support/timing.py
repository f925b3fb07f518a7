"""Runs the product's training loop, and notes when each step ends."""

import asyncio
import tempfile
import time
from pathlib import Path
from unittest import mock

from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.monitoring.prometheus import Exporter
from counterturn.cluster.planning.plan import make_plan
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.store.run_folder import FORMAT, RunFolder
from counterturn.cluster.training.session import run_session


def demo_plan(*overrides):
    return make_plan(load_recipe("demo", ["eval.every=0", "checkpoint.every=0", *overrides]), training=True)


def timed_steps(plan, in_process=False):
    """The lines of metrics from the second step on, each with the `seconds` since the one before.

    Each also has `run_tokens`, the tokens that the whole run sampled, with those of the first step.
    """
    lines = []
    with tempfile.TemporaryDirectory() as out, start_runtime(plan, in_process) as runtime:

        def record(line):
            lines.append(line | {"ended": time.perf_counter()})

        run = RunFolder(Path(out))
        run.write_header({"format": FORMAT, "command": "train"})
        asyncio.run(run_session(plan, run, runtime, Monitor(plan, run, mock.Mock(), Exporter("timed"), [record])))
    lines = [line | {"run_tokens": total(lines, "sampled_tokens")} for line in lines]
    return [line | {"seconds": line["ended"] - before["ended"]} for before, line in zip(lines, lines[1:])]  # noqa: B905, RUF007


def total(lines, key):
    return sum(line[key] for line in lines)
