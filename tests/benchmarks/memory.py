"""Peak memory of an InfoPO step at ten times the turns at ten times the vocabulary, and at ten times the episodes.

Linux only. Each case runs in a new process, and in one pass unless it names a budget.
The weights, their gradients and Adam's state exist before the measurement.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

sys.path[0] = str(Path(__file__).parents[1])

from support.learning import make_learner
from support.workloads import Workload, with_infopo, write_random_model

# A short prompt, since a long one would hide the growth.
FEW_TURNS = Workload(prompt=32, turns=5, action=16, observation=16)
THINKING = replace(FEW_TURNS, episodes=4, thinking=32)
CASES = {
    "memory_growth_10x_turns": [(FEW_TURNS, 4096), (replace(FEW_TURNS, turns=50), 4096)],
    "memory_growth_10x_turns_thinking": [(THINKING, 4096), (replace(THINKING, turns=50), 4096)],
    "memory_growth_10x_vocab": [(Workload(), 15_194), (Workload(), 151_936)],
    "memory_growth_10x_episodes_walked": [
        (replace(FEW_TURNS, episodes=count, turns=32), 4096, 256) for count in (2, 20)
    ],
}


def status(key):
    return int(re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def peak(workload, vocabulary, budget=2**20):
    with tempfile.TemporaryDirectory() as folder:
        learner = make_learner(write_random_model(folder, vocabulary), with_infopo(), token_budget=budget)
        learner.step([Workload(episodes=2, prompt=8, turns=2).build(min(vocabulary, 4096))[1]], 1, 1)
        for weight in learner.policy.parameters():
            weight.grad = torch.zeros_like(weight)
        _, group = workload.build(vocabulary)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = status("VmRSS")
        outcome = learner.step([group], 1, 1)
        assert outcome.grad_norm > 0
        return status("VmHWM") - before, outcome.sums["tree_tokens"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    toy = parser.parse_args().toy
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # What is freed goes back at once.
    result = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, cases in CASES.items():
            if toy:
                cases = [
                    (replace(workload, episodes=2, prompt=8, turns=workload.turns // 25 + 2), size // 32)
                    for workload, size, *_ in cases
                ]
            (small, few), (large, many) = pool.starmap(peak, cases, chunksize=1)
            print(f"{name}: {small / 2**20:.0f} MiB for {few} tokens, {large / 2**20:.0f} MiB for {many}", flush=True)
            result[name] = round(large / small, 3)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
