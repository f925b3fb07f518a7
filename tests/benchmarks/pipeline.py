"""The training loop on Ray against the same in one process, and with scripted latencies how it scales and overlaps.

In the scripted runs the loop, the workers and the sandboxes are the product's. Replicas and the learner only wait.
Each such run is a process of its own, which like its actors is forked from a Python that has imported torch.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.actors.inference.engine import SELF_CHECK, GenerationOutput
from counterturn.actors.learner.actor import Room, StepStats
from counterturn.actors.rpc.actor import PoolActor
from counterturn.cluster.runtime import learner_group, pools

from support.commands import GAMES
from support.slow_user import slow_user
from support.timing import demo_plan, timed_steps, total
from support.warm import warm

LEARNER_SECONDS = 0.3
IN_FLIGHT, TURNS = 256, 16
TOY = ["rollout.groups=2", "rollout.max_turns=2", "steps=2"]


def scripted_replica(slots, seconds):
    class Replica(PoolActor):
        """Serves `slots` requests at once, each in `seconds`."""

        async def start(self, *_):
            self.slots, self.version = asyncio.Semaphore(slots), 0
            self.begin()

        async def generate(self, requests):
            first = self.version
            if requests[0].episode != SELF_CHECK:
                assert len(requests) == 1
                async with self.slots:
                    await asyncio.sleep(seconds)
            return [self.reply(own, first) for own in requests]

        def reply(self, request, first):
            token, count = 40 + request.seed % 50, request.top_logprobs
            top_logprobs = {"top_ids": [[token] * count], "top_logprobs": [[-1.0] * count]} if count else {}
            return GenerationOutput(
                ids=[token], logprobs=[-1.0], first_version=first, last_version=self.version, **top_logprobs
            )

        async def receive(self, manifest, version):
            self.version = version
            return 0

        async def join(self, *_): ...

        async def close(self): ...

    return Replica


class Rank:
    last_step = 0

    def step(self, step, *_):
        time.sleep(LEARNER_SECONDS)
        self.last_step = step
        return StepStats(Counter(), Counter(), Counter(), 0.0)

    def completed_step(self):
        return self.last_step

    def score(self, texts):
        return [[-1.0]] * len(texts)

    def send(self, *_):
        return 0

    def start(self, *_):
        return []

    def room(self):
        return Room(2**33, False, None)

    def save(self, *_):
        return {}, []

    def join(self, *_): ...

    take = finish_save = export = use_memory = join


def scripted_run(slots, seconds, overrides, in_process=False):
    """Returns the metrics of a run whose replicas and learner only wait."""
    plan = demo_plan(f"env.name={GAMES}:Tail", "rollout.group_size=4", *overrides)
    as_on_vllm = replace(plan.recipe.rollout, engine="vllm")  # Each episode goes at its own pace.
    replica = scripted_replica(slots, seconds)
    with mock.patch.object(pools, "Replica", replica), mock.patch.object(learner_group, "LearnerActor", Rank):
        lines = timed_steps(replace(plan, recipe=replace(plan.recipe, rollout=as_on_vllm)), in_process)
    assert max(line["lag"] for line in lines) <= plan.placement.max_lag
    return lines


def scripted(*overrides, slots, seconds, toy, with_last_steps=False):
    """Does a `scripted_run` in a fork. A `toy` run is short, stays in this process, and starts no Ray."""
    if toy:
        return scripted_run(slots, seconds, [*overrides, *TOY], in_process=True)
    command = warm(__file__, "--run", json.dumps([slots, seconds, overrides]))
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = json.loads(next(line for line in printed.splitlines() if line.startswith("[{")))
    # The last steps drain batches that were begun before, with no new ones beside them.
    lines = lines if with_last_steps else lines[:-2]
    print(*overrides, f"{total(lines, 'sampled_tokens')} turns in {total(lines, 'seconds'):.1f} s", flush=True)
    return lines


def side_by_side(run, keys, toy):
    """Does a run for each key at the same time. They mostly wait, and what they compute fits the cores."""
    if toy or not keys:
        return list(map(run, keys))
    warm()  # The first call starts the Python to fork from.
    with ThreadPoolExecutor(len(keys)) as threads:
        return list(threads.map(run, keys))


def speed(lines):
    return total(lines, "sampled_tokens") / total(lines, "seconds")


def against_one_process(toy):
    threads = torch.get_num_threads()
    on_ray, in_process = (timed_steps(demo_plan("steps=17", *TOY * toy), own) for own in (False, True))
    # On one thread the two are equal bit for bit. On several, some processors round them differently.
    tolerance = 0 if threads == 1 else 1e-4
    norms = ([line["grad_norm"] for line in lines] for lines in (on_ray, in_process))
    torch.testing.assert_close(*norms, rtol=tolerance, atol=0)
    print(f"{total(on_ray, 'seconds'):.1f} s on Ray, {total(in_process, 'seconds'):.1f} s in one process")
    return {"share_of_in_process": speed(on_ray) / speed(in_process)}


def scaling(toy):
    keys = ["steps=12", "env.shortest=2", "env.longest=4", "rollout.max_lag=2"]
    run = partial(scripted, *keys, slots=4, seconds=0.15, toy=toy)
    one, eight = (run(f"rollout.replicas={n}", f"rollout.groups={4 * n}") for n in (1, 8))
    return {"scaling_efficiency": speed(eight) / speed(one) / 8}


def overlap(toy):
    keys = ["steps=40", "env.shortest=2", "env.longest=40", "rollout.groups=8"]
    run = partial(scripted, *keys, slots=256, seconds=0.1, toy=toy)
    waiting, ahead = side_by_side(run, ["rollout.max_lag=0", "rollout.max_lag=2"], toy)
    assert waiting[0]["run_tokens"] == ahead[0]["run_tokens"]  # The same groups, in another order.
    return {"async_speedup": speed(ahead) / speed(waiting)}


def long_tail(toy):
    """Compares a run in which one episode in 50 is 30 times slower with one that has no such episodes.

    A turn takes 0.1 s, or 3 s in a slow episode, which thus lasts for about 20 steps. The bound on staleness leaves
    room for that. The last steps count too, where the learner waits for the last slow episodes.
    """
    keys = [f"env.name={GAMES}:Stragglers", "rollout.groups=8", "rollout.max_lag=32", "steps=400"]
    run = partial(scripted, *keys, slots=256, seconds=0.1, toy=toy, with_last_steps=True)
    even, tail = side_by_side(run, ["env.seconds=0", "env.seconds=2.9"], toy)
    return {
        "tail_efficiency": total(even, "seconds") / total(tail, "seconds"),
        "tail_mean_lag": total(tail, "mean_lag") / len(tail),
    }


def user_efficiency(seconds, timed, toy):
    """Turns in a second of playing, over those of episodes that wait for nothing but the user, in `timed` steps."""
    talk = [f"env.name={GAMES.with_name('talks.py')}:Interview", f"env.turns={TURNS}", "rollout.max_lag=0"]
    sizes = [f"steps={timed + 1}", f"rollout.groups={IN_FLIGHT // 4}"]
    with slow_user(seconds, most_busy=IN_FLIGHT) as keys:
        lines = scripted(*talk, *sizes, *keys, slots=IN_FLIGHT, seconds=0, toy=toy, with_last_steps=True)
    assert total(lines, "sampled_tokens") == len(lines) * (2 * 4 * 2 if toy else IN_FLIGHT * TURNS)
    return total(lines, "sampled_tokens") / total(lines, "rollout_seconds") / (IN_FLIGHT / seconds)


WORKLOADS = {
    "in_process": against_one_process,
    "scaling": scaling,
    "async": overlap,
    "tail": long_tail,
    "slow_user": lambda toy: {"slow_user_efficiency": user_efficiency(0.2, timed=5, toy=toy)},
    "slower_user": lambda toy: {"slower_user_efficiency": user_efficiency(1.0, timed=2, toy=toy)},
}
LONG_WAITS = ("async", "tail")
"""These take minutes and little processor time, so they run side by side. Every other has the machine to itself."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="Runs these workloads alone.")
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        print(json.dumps(scripted_run(*options.run)))
        return

    def measure(workload):
        return WORKLOADS[workload](options.toy)

    results = [measure(workload) for workload in options.only if workload not in LONG_WAITS]
    results += side_by_side(measure, [workload for workload in options.only if workload in LONG_WAITS], options.toy)
    print(json.dumps({name: round(value, 3) for result in results for name, value in result.items()}))


if __name__ == "__main__":
    main()
