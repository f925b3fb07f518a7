"""The learner's step on a prefix tree against the same step on flat sequences, with GRPO and with InfoPO.

One thread. The flat side merges turns into one sequence wherever they only append, and computes logits only where they
are scored. Both sides include rendering and the optimiser, and both are fused or neither is. Each ratio is the median
of three rounds after a warm-up. Arguments choose workloads; the default is all of them.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.credit.combine import CreditPipeline
from counterturn.learner.model.blocks.fusion import MOST_VARIANTS
from counterturn.learner.options.learner import OptimizerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.flops import FlopCounts
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.optimizer import Optimizer
from counterturn.learner.training.sequences import action_sequences
from counterturn.learner.tree.prefix_tree import count_nodes

from support.flat import flat_backward
from support.learning import make_learner, tree_step
from support.models import plain_model
from support.workloads import Workload, with_infopo, write_random_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


@dataclass(frozen=True)
class Case:
    workload: Workload
    model: str | None = None
    """By default it is a random one, of the prototype's sizes."""
    fused: bool = False


CASES = {
    "prototype": Case(Workload(), fused=True),
    "prototype_plain": Case(Workload()),
    "thinking": Case(Workload(episodes=4, turns=4, thinking=256)),
    "50_turns": Case(Workload(episodes=4, turns=50, action=8, observation=8)),
    "smollm2": Case(Workload(episodes=4, prompt=256, turns=4), SMOLLM2, fused=True),
    "smollm2_plain": Case(Workload(episodes=4, prompt=256, turns=4), SMOLLM2),
}
LONG = Workload(episodes=4, prompt=448, turns=100, action=8, observation=8)
"""Its episodes have 2,040 tokens."""
TOY = Workload(episodes=2, prompt=8, turns=3, thinking=4, action=4, observation=4)
PAIRS = [("infopo", "grpo"), ("infopo", "flat_grpo"), ("flat_infopo", "infopo")]


def cpu_seconds(function):
    """Its time, and its result."""
    began = time.process_time()
    result = function()
    return time.process_time() - began, result


def matmul_peak(size):
    a, out = torch.randn(size, size), torch.empty(size, size)
    return 2 * size**3 / min(cpu_seconds(lambda: torch.mm(a, a, out=out))[0] for _ in range(3))


def sides(path, chat, group, methods, fused):
    """The tree's step and the flat one. Their rate is 0, so that every round computes the same."""
    learner, flat = make_learner(path, methods, lr=0, compile=fused, token_budget=2**14), plain_model(path)
    learner.chat, optimizer = chat, Optimizer(flat, OptimizerOptions(lr=0))
    assert learner.policy.fusion.on == fused, learner.policy.fusion.obstacle
    if fused:
        for layer in flat.model.layers:
            layer.compile(dynamic=True)
        flat_backward(flat, [TOY.build()[1]], chat, methods, LossOptions())  # Compiles it, as loading did the learner.
        flat.zero_grad()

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


def measure(name, path, case, matmul_size):
    chat, group = case.workload.build()
    grpo, flat_grpo, check_grpo = sides(path, chat, group, CreditPipeline({}), case.fused)
    infopo, flat_infopo, check_infopo = sides(path, chat, group, with_infopo(), case.fused)
    steps = {"grpo": grpo, "infopo": infopo, "flat_grpo": flat_grpo, "flat_infopo": flat_infopo}
    for step in steps.values():  # A first step also allocates Adam's state, and grows the heap.
        step()
    times, outcomes, peak = [], {}, matmul_peak(matmul_size)
    for _ in range(ROUNDS):
        times.append({})
        for side, step in steps.items():
            times[-1][side], outcomes[side] = cpu_seconds(step)
            peak = max(peak, matmul_peak(matmul_size))  # The best that the machine does at any time in the run.
        print(name, "CPU seconds:", *(f"{side} {spent:.2f}" for side, spent in times[-1].items()), sep="  ", flush=True)
    check_grpo()
    check_infopo()
    ratios = {f"{a}_over_{b}": statistics.median(timing[a] / timing[b] for timing in times) for a, b in PAIRS}
    flops = FlopCounts.of(plain_model(path)).of_step(outcomes["infopo"].sums)
    speed = flops / statistics.median(timing["infopo"] for timing in times)
    return {key: round(value, 3) for key, value in (ratios | {"share_of_matmul_peak": speed / peak}).items()}


def over_budget(path, workload):
    """An InfoPO step whose episodes are 4 times the budget, against the same step in one pass."""
    chat, group = workload.build()
    budget = max(len(text.ids) for text in action_sequences(group.episodes)) // 4
    seconds, gradients = [], []
    for tokens in (2**20, budget):
        learner, rows = make_learner(path, with_infopo(), token_budget=tokens), Counter()
        learner.chat = chat
        # The embedding sees every token that is computed, whatever the learner's own metrics say.
        learner.policy.model.get_input_embeddings().register_forward_hook(
            lambda _, inputs, __, rows=rows: rows.update({torch.is_grad_enabled(): inputs[0].numel()})
        )
        spent, (_, gradient) = cpu_seconds(partial(tree_step, learner, [group]))
        seconds.append(spent)
        gradients.append(torch.cat([each.flatten() for each in gradient.values()]).double())
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()
    batch = GroupBatch(group, chat, with_infopo())
    ratios = {
        "scoring_computed_over_distinct": rows[False] / count_nodes(batch.sequences + batch.probes),
        "training_computed_over_distinct": rows[True] / count_nodes(batch.sequences),
    }
    ratios |= {"computed_over_distinct": max(ratios.values()), "walk_over_one_pass": seconds[1] / seconds[0]}
    return {key: round(value, 3) for key, value in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(["over_budget", *CASES]))
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    cases = {"prototype": Case(TOY)} if arguments.toy else CASES
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = MOST_VARIANTS  # The flat side would run plain beyond torch's own limit.
    with tempfile.TemporaryDirectory() as folder:
        prototype, results = write_random_model(folder), {}
        for name in arguments.workloads or ["over_budget", *cases]:
            if name == "over_budget":
                results[name] = over_budget(prototype, TOY if arguments.toy else LONG)
            else:
                results[name] = measure(
                    name, cases[name].model or prototype, cases[name], 128 if arguments.toy else 2048
                )
    headline = {key: value for key, value in results.get("prototype", {}).items() if "_over_" in key}
    for name, key in (("smollm2", "share_of_matmul_peak"), ("over_budget", "computed_over_distinct")):
        if name in results:
            headline[key] = results[name][key]
    print(json.dumps(headline | results))


if __name__ == "__main__":
    main()
