"""The learner's step on a prefix tree against the same step on flat sequences, with GRPO and with InfoPO.

One thread. The flat side merges turns into one sequence wherever they only append, and computes logits only where they
are scored. Both sides include rendering and the optimiser. Arguments choose workloads; the default is all of them.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.credit.combine import CreditPipeline
from counterturn.learner.options.learner import OptimizerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.optimizer import Optimizer

from support.flat import flat_backward
from support.learning import make_learner
from support.models import plain_model
from support.workloads import Workload, step_flops, with_infopo, write_random_model

WORKLOADS = {
    "prototype": (Workload(), None, 7),
    "thinking": (Workload(episodes=4, turns=4, thinking=256), None, 3),
    "50_turns": (Workload(episodes=4, turns=50, action=8, observation=8), None, 1),
    "smollm2": (Workload(episodes=4, prompt=256, turns=4), "HuggingFaceTB/SmolLM2-135M-Instruct", 2),
}
"""Each with its model, where that is not the prototype's, and its number of rounds."""
TOY = {"prototype": (Workload(episodes=2, prompt=8, turns=2, thinking=4, action=4, observation=4), None, 1)}
PAIRS = [("infopo", "grpo"), ("infopo", "flat_grpo"), ("flat_infopo", "infopo")]


def cpu_seconds(function):
    began = time.process_time()
    function()
    return time.process_time() - began


def matmul_peak(size):
    a, out = torch.randn(size, size), torch.empty(size, size)
    return 2 * size**3 / min(cpu_seconds(lambda: torch.mm(a, a, out=out)) for _ in range(3))


def sides(path, chat, group, methods):
    """The tree's step and the flat one. Their rate is 0, so that every round computes the same."""
    learner, flat = make_learner(path, methods, lr=0), plain_model(path)
    learner.chat, optimizer = chat, Optimizer(flat, OptimizerOptions(lr=0))

    def flat_step():
        flat_backward(flat, [group], chat, methods, LossOptions())
        optimizer.step(1, 1)

    def assert_same_gradient():
        """Adam's first moment is a multiple of it."""
        ours, theirs = (
            torch.cat([each.adam.state[weight]["exp_avg"].flatten() for weight in each.parameters.values()]).double()
            for each in (learner.optimizer, optimizer)
        )
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()

    return lambda: learner.step([group], 1, 1), flat_step, assert_same_gradient


def measure(name, path, workload, rounds, matmul_size):
    chat, group = workload.build()
    grpo, flat_grpo, check_grpo = sides(path, chat, group, CreditPipeline({}))
    infopo, flat_infopo, check_infopo = sides(path, chat, group, with_infopo())
    steps = {"grpo": grpo, "infopo": infopo, "flat_grpo": flat_grpo, "flat_infopo": flat_infopo}
    times, peak = [], matmul_peak(matmul_size)
    for _ in range(rounds):
        times.append({})
        for side, step in steps.items():
            times[-1][side] = cpu_seconds(step)
            peak = max(peak, matmul_peak(matmul_size))  # The best that the machine does at any time in the run.
        print(name, "CPU seconds:", *(f"{side} {spent:.2f}" for side, spent in times[-1].items()), sep="  ", flush=True)
    check_grpo()
    check_infopo()
    ratios = {f"{a}_over_{b}": statistics.median(timing[a] / timing[b] for timing in times) for a, b in PAIRS}
    speed = step_flops(plain_model(path), chat, group) / statistics.median(timing["infopo"] for timing in times)
    return {key: round(value, 3) for key, value in (ratios | {"share_of_matmul_peak": speed / peak}).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    workloads = TOY if arguments.toy else WORKLOADS
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        prototype, results = write_random_model(folder), {}
        for name in arguments.workloads or workloads:
            workload, path, rounds = workloads[name]
            results[name] = measure(name, path or prototype, workload, rounds, 128 if arguments.toy else 2048)
    headline = {key: value for key, value in results.get("prototype", {}).items() if "_over_" in key}
    if "smollm2" in results:
        headline["share_of_matmul_peak"] = results["smollm2"]["share_of_matmul_peak"]
    print(json.dumps(headline | results))


if __name__ == "__main__":
    main()
