"""A weight update of SmolLM2-135M, checksums included, against one bare gloo broadcast of as many bytes.

Both run between the same two Ray actors: the product's learner rank and its embedded replica.
"""

import argparse
import asyncio
import json
import math
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.actors.inference.actor import Replica
from counterturn.actors.learner.actor import LearnerActor
from counterturn.cluster.runtime import learner_group, pools
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.training.broadcaster import Broadcaster

from support.timing import demo_plan

ROUNDS = 21


class Sender(LearnerActor):
    def bare(self, size):
        self.flat = torch.ones(size) if not hasattr(self, "flat") else self.flat
        self._channels["replicas"].broadcast(self.flat).wait()


class Receiver(Replica):
    async def bare(self, size):
        self.flat = torch.zeros(size) if not hasattr(self, "flat") else self.flat
        self._engine._channel.broadcast(self.flat).wait()
        assert self.flat[-1] == 1


async def measure(plan, runtime, rounds):
    learner, rollouts = learner_group.LearnerGroup(plan, runtime), pools.ActorPools(plan, runtime)
    async with rollouts.running():
        manifest, _ = await asyncio.gather(learner.start(), rollouts.wait_ready())
        broadcaster = Broadcaster(plan, runtime, learner, rollouts, manifest, "replicas")
        await broadcaster.send(0)
        size, ratios = sum(math.prod(shape) for _, shape in manifest), []
        for version in range(1 + rounds):
            began = time.perf_counter()
            await asyncio.gather(*(own.handle.bare.remote(size) for own in learner.actors + rollouts.replicas.actors))
            bare = time.perf_counter() - began
            update = (await broadcaster.send(version)).sync_seconds  # It raises unless the weights arrived.
            print(f"{4 * size / 2**20:.0f} MiB: bare {bare:.3f} s, update {update:.3f} s", flush=True)
            ratios.append(update / bare)
    return statistics.median(ratios[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    toy = parser.parse_args().toy
    plan = demo_plan() if toy else demo_plan("model.path=HuggingFaceTB/SmolLM2-135M-Instruct")
    with (
        mock.patch.object(pools, "Replica", Receiver),
        mock.patch.object(learner_group, "LearnerActor", Sender),
        start_runtime(plan) as runtime,
    ):
        print(json.dumps({"sync_over_broadcast": round(asyncio.run(measure(plan, runtime, 1 if toy else ROUNDS)), 3)}))


if __name__ == "__main__":
    main()
