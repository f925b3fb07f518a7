"""The command line, with actors that are killed at chosen moments: `python -m support.faults ARGUMENT...`.

The folder in FAULTS holds a file for each fault. The first actor to reach its moment takes it, and dies by SIGKILL.
With the variables of `fake_nccl.variables`, the weights go over that stand-in for NCCL.
"""

import json
import os
import signal
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

from counterturn.actors.inference import actor as replica
from counterturn.actors.learner import actor as rank
from counterturn.actors.rollout import policy_agent, worker
from counterturn.actors.sandbox import actor as sandbox
from counterturn.actors.weight_sync import broadcast
from counterturn.cluster.cli import main as cli
from counterturn.cluster.runtime import learner_group, pools
from counterturn.learner.training import checkpoint

PASSED = Counter()


def plant(folder, run, moment, step, passes=0, victim="actor"):
    """It strikes once `run` has recorded `step`, and an actor has then passed the moment `passes` times.

    For a victim other than the `actor`, the actor waits in that moment for the test to do the killing.
    """
    folder.mkdir(exist_ok=True)
    fault = {"metrics": str(run / "metrics.jsonl"), "step": step, "passes": passes, "victim": victim}
    (folder / f"{moment}-{step}.planted").write_text(json.dumps(fault))


def waiting(folder):
    """The faults whose victims the test must kill, each with the name of the waiting actor's host."""
    for path in folder.glob("*.waiting"):
        yield json.loads(path.read_text())["victim"], path.suffixes[-2][1:]
        path.rename(path.with_suffix(".struck"))


def reach(moment):
    for path in Path(os.environ["FAULTS"]).glob(f"{moment}-*.planted"):
        with suppress(FileNotFoundError):  # Another actor took it.
            fault = json.loads(path.read_text())
            PASSED[path] += f'{{"step": {fault["step"]},' in Path(fault["metrics"]).read_text()
            if PASSED[path] <= fault["passes"]:
                continue
            if fault["victim"] == "actor":
                path.rename(path.with_suffix(".struck"))
                os.kill(os.getpid(), signal.SIGKILL)
            taken = path.rename(path.with_suffix(f".{socket.gethostname().partition('.')[0]}.waiting"))
            while taken.exists():
                time.sleep(0.1)


def after(owner, name, moment):
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        result = original(*arguments, **keywords)
        reach(moment)
        return result

    setattr(owner, name, wrapped)


def after_each_bucket(moment):
    """A small model then travels as a large one does: in many buckets, of which a few are under way."""
    if any(Path(os.environ["FAULTS"]).glob("*_broadcast-*")):  # Not with vLLM, whose own process would not follow.
        broadcast.ALONE_BYTES, broadcast.IN_FLIGHT_BYTES = 2**12, 2**15
        after(broadcast.Channel, "broadcast", moment)


def transport():
    return "nccl" if "FAKE_NCCL" in os.environ else "gloo"


class Rank(rank.LearnerActor):
    def start(self, *arguments):
        after_each_bucket("rank_broadcast")
        after(checkpoint, "write_pieces", "rank_checkpoint")
        after(rank, "write_episodes", "rank_step")
        return super().start(*arguments)

    def join(self, rendezvous, _, *arguments):
        super().join(rendezvous, transport(), *arguments)


class Replica(replica.Replica):
    async def start(self, kind, options, *arguments):
        after_each_bucket("replica_broadcast")
        await super().start(kind, replace(options, transport=transport()), *arguments)
        if any(Path(os.environ["FAULTS"]).glob("*.broken")):
            raise RuntimeError("This node's GPU is broken.")

    async def receive(self, *arguments):
        reach("replica_receive")
        return await super().receive(*arguments)

    async def join(self, *arguments):
        reach("replica_join")
        await super().join(*arguments)

    async def generate(self, requests):
        if requests[0].episode != replica.SELF_CHECK:
            reach("replica_turn")
        return await super().generate(requests)


class Worker(worker.Worker):
    async def start(self, *arguments):
        if self._work is None:
            after(policy_agent, "set_context", "worker_turn")
        await super().start(*arguments)


class Sandbox(sandbox.Sandbox):
    async def run(self, calls):
        reach("sandbox_turn")
        return await super().run(calls)


if __name__ == "__main__":
    from support import faults  # Under the name by which the actors' processes import it.

    with mock.patch.multiple(pools, Replica=faults.Replica, Worker=faults.Worker, Sandbox=faults.Sandbox):
        learner_group.LearnerActor = faults.Rank
        cli.main()
