"""One GPU: an InfoPO step on a Qwen3-0.6B-shaped model with random weights, on a tree of 16K tokens, against flat.

It needs only torch and transformers. The last line is for the default, fused layers, with the plain ones as `eager`.
`--toy` is a tiny model on a CPU, where nothing is fused, which shows only that the script runs.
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

import support.checkout  # noqa: F401

# isort: split
from counterturn.learner.training.flops import FlopCounts
from counterturn.learner.training.group_batch import GroupBatch

from support.learning import make_learner
from support.models import plain_model
from support.parity import flat_results, relative_errors, tree_results
from support.workloads import Workload, with_infopo, write_random_model

QWEN3 = {"architecture": "qwen3", "tied": True, "hidden_size": 1024, "intermediate_size": 3072}
QWEN3 |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
SMALL = {"architecture": "qwen3", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}


def seconds(function, device, rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak", type=float, default=989e12, help="Dense bfloat16 FLOP/s; by default an H100 SXM's.")
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        sys.exit("There is no GPU here, so nothing was measured.")
    device, vocabulary, sizes = ("cpu", 256, SMALL) if arguments.toy else ("cuda", 151_936, QWEN3)
    workload = Workload(prompt=16, turns=2) if arguments.toy else Workload(prompt=2048, action=120, observation=120)
    chat, group = workload.build(vocabulary)
    batch, result = GroupBatch(group, chat, with_infopo()), {}

    with tempfile.TemporaryDirectory() as folder:
        path = write_random_model(folder, vocabulary, **sizes)
        flat = plain_model(path).to(device)
        exact = flat_results(flat, batch.sequences, batch.probes)
        theirs = relative_errors(flat_results(flat, batch.sequences, batch.probes, torch.bfloat16), exact)
        flat_seconds = seconds(lambda: flat_results(flat, batch.sequences, batch.probes, torch.bfloat16), device, 1)

        for name in ("eager", "fused"):
            options = {"token_budget": 2**15, "lr": 0, "compile": None if name == "fused" else False}
            learner = make_learner(path, with_infopo(), device=device, dtype=torch.bfloat16, **options)
            if obstacle := learner.policy.fusion.obstacle:
                sys.exit(f"The layers cannot be fused, because {obstacle}.")
            ours = relative_errors(tree_results(learner.policy, batch.sequences, batch.probes), exact)
            error = max(
                error_of_tree / error_of_flat for error_of_tree, error_of_flat in zip(ours, theirs, strict=True)
            )
            assert error < 2, f"Errors of log-probabilities and gradient: {ours} on the tree, {theirs} flat."
            sums = learner.step([group], 1, 1).sums
            tokens, flops = sums["tree_tokens"], FlopCounts.of(learner.policy.model).of_step(sums)
            step = seconds(lambda: learner.step([group], 1, 1), device, 5)  # noqa: B023
            print(f"{name}: {tokens} tree tokens in {step:.3f} s; flat, with no optimiser, {flat_seconds:.3f} s")
            result[name] = {
                "error_over_flat_bfloat16": round(error, 3),
                "flat_over_tree": round(flat_seconds / step, 3),
                "mfu": round(flops / step / arguments.peak, 3),
            }
            print(json.dumps(result[name] | {"eager": result["eager"]}), flush=True)


if __name__ == "__main__":
    main()
