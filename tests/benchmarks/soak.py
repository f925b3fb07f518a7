"""The memory of a run of 2,000 steps on Ray: in its last tenth, over that in its second tenth.

The policy is tiny, so that a leak of a few kilobytes a step is not lost beside it. The learner is slower than the
rollouts, which run ahead, and every group passes through the object store.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean
from unittest import mock

sys.path[0] = str(Path(__file__).parents[1])
os.environ["RAY_max_direct_call_object_size"] = "2000"  # noqa: SIM112

import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.monitoring.prometheus import Exporter
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.opening import opened
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.session import run_session

from support.commands import GAMES
from support.models import write_model
from support.timing import demo_plan

PROCESSES = {
    "ray::LearnerActor": "learner",
    "ray::Replica": "replicas",
    "ray::Worker": "workers",
    "ray::Sandbox": "sandboxes",
}
PROCESSES |= {"raylet": "raylet", "gcs_server": "gcs"}


def sample(state):
    """Bytes. A process counts its resident memory, less files and the object store."""

    def private(process):
        memory = process.memory_info()
        return memory.rss - memory.shared

    driver = psutil.Process()
    sizes = Counter(driver=private(driver))
    for process in driver.children(recursive=True):
        if kind := PROCESSES.get(process.name().partition(".")[0]):
            sizes[kind] += private(process)
    sizes["object_store"] = get_memory_info_reply(state).store_stats.object_store_bytes_used
    return sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="?", default=2000)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    steps = 10 if arguments.toy else arguments.steps
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        plan = demo_plan(
            *(f"steps={steps}", f"model.path={write_model(Path(folder, 'model'))}", f"env.name={GAMES}:Chatter"),
            *("rollout.groups=4", "rollout.group_size=4", "sampling.max_tokens=4", "rollout.max_lag=2"),
            *("loss.entropy_bonus=0.01", "eval.every=100", "eval.episodes=16", "checkpoint.every=100"),
        )
        run = RunFolder(Path(folder, "run"))
        with opened(run, plan.recipe, "train"), ControlFiles(run.path).held(), start_runtime(plan) as runtime:
            state = get_state_from_address(ray.get_runtime_context().gcs_address)

            def record(line):
                if line["step"] and line["step"] % max(1, steps // 200) == 0:
                    samples.append(sample(state))
                if line["step"] and line["step"] % (steps // 10) == 0:
                    print(line["step"], {name: f"{own / 2**20:.2f}" for name, own in samples[-1].items()}, flush=True)

            # A mock would remember every call, and be the leak.
            display = mock.NonCallableMock(stage=lambda _: None, show=lambda _: None)
            restarts = asyncio.run(
                run_session(plan, run, runtime, Monitor(plan, run, display, Exporter("soak"), [record]))
            )
        assert not any(restarts.values()) and len(run.lines()) == steps + 1
    tenth = len(samples) // 10
    early, late = samples[tenth : 2 * tenth], samples[-tenth - 1 : -1]  # At the last step nothing is queued.
    before, after = ({name: fmean(own[name] for own in part) for name in samples[-1]} for part in (early, late))
    print(json.dumps({f"{name}_growth": round(after[name] / own, 3) if own else None for name, own in before.items()}))


if __name__ == "__main__":
    main()
