"""Peak memory of loading, exporting, saving and resuming on four ranks, the estimate, and rooflines. Linux only.

Each figure is the worst rank's peak resident memory, less that of the process before it loaded a model, over the state
that the rank keeps. That is its shard of the weights in `load` and `export`, with Adam's state in `save` and `resume`.

A roofline is the MFU that an H100 would reach if every kernel of one rank's step ran at the rates in
`support/roofline.py`, with no gap between them and with communication hidden. It is an upper bound, not a measurement.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.actors.weight_sync.broadcast import Rendezvous
from counterturn.cluster.runtime.local_ray import loopback_only
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.scratch import fit_tokenizer
from counterturn.learner.model.weights.lazy import local_rows
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.checkpoint import BackgroundSaver, load_checkpoint
from counterturn.learner.training.distributed import gather, join_ranks
from counterturn.learner.training.export import export_model
from counterturn.learner.training.optimizer import Optimizer

from support.models import CORPUS, write_family
from support.real_sizes import CONFIGS
from support.tracing import estimate_ratios, roofline
from support.workloads import Workload

WIDTH = {"vocab_size": 49152, "hidden_size": 960, "num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64}
MODELS = {
    "llama": WIDTH | {"num_hidden_layers": 32, "intermediate_size": 2560, "tie_word_embeddings": True},
    "qwen3_moe": WIDTH | {"num_hidden_layers": 4, "num_experts": 32, "moe_intermediate_size": 640},
}
"""The first has the sizes of SmolLM2-360M. The second has few and large stacks of experts, which is the hard case."""

ROOFLINES = {"8b": "infopo-akinator-8gpu", "4b_lora": "infopo-akinator-80gb", "8b_on_8_ranks": "infopo-akinator-16gpu"}
"""The recipe of each roofline: Qwen3-8B on four ranks, Qwen3-4B with an adapter beside vLLM, and Qwen3-8B on eight."""
GROUP = Workload(episodes=8, prompt=2048, turns=20, action=98, observation=98)
"""It has 32,616 distinct tokens, besides those of InfoPO's probes."""
ALL_CHECKPOINTED = ("learner.activation_checkpointing=true", "learner.token_budget=32768")


def rooflines(recipes, overrides=()):
    found = {}
    for key, recipe in recipes.items():
        for suffix, keys in (("", ()), ("_unfused", ALL_CHECKPOINTED)):
            figures = roofline(recipe, (*keys, *overrides), GROUP, fused=not suffix)
            found[key + suffix] = {name: round(value, 3) for name, value in figures.items()}
            print(f"{key}{suffix}: {found[key + suffix]}", flush=True)
    return found


def toy_rooflines():
    """Traces the first recipe with two of its layers."""
    architecture, settings = CONFIGS["Qwen/Qwen3-8B"]
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(architecture, **settings | {"num_hidden_layers": 2}).save_pretrained(folder)
        return rooflines({"8b": ROOFLINES["8b"]}, [f"model.path={folder}"])


def status(key):
    return int(re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def write_random(folder, family):
    """In bfloat16, and with each expert apart, as models are published."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **MODELS[family]), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.detach().uniform_(-0.03, 0.03)
    model.save_pretrained(folder)
    fit_tokenizer(CORPUS, 320).save_pretrained(folder)
    return str(folder)


def rank_figures(rank, ranks, path, folder):
    torch.set_num_threads(1)
    join_ranks(Rendezvous(f"{folder}/rendezvous", ranks, 600).store(), rank, ranks, "cpu", 600)
    gather(None)
    chat, options = Chat.load(ModelOptions(path=path)), LearnerOptions(ranks=ranks)
    bare, figures = status("VmRSS"), {}

    def measure(name, work, copies):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        began, result = time.perf_counter(), work()
        shard = sum(local_rows(weight)[0].nbytes for weight in (result or policy).parameters())
        figures[f"{name}_peak_over_shard"] = (status("VmHWM") - bare) / (copies * shard)
        figures[f"{name}_seconds"] = time.perf_counter() - began
        gather(None)
        return result

    policy = measure("load", lambda: Policy.load(path, "cpu", torch.float32, options), 1)
    measure("export", lambda: export_model(policy, chat, folder / "export"), 1)

    optimizer = Optimizer(policy, options)
    saver = BackgroundSaver(optimizer)
    for weight in policy.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step(1, 1)

    def save():
        began = time.perf_counter()
        saver.begin(folder / "checkpoint", {})
        figures["save_blocks_seconds"] = time.perf_counter() - began
        saver.finish()

    measure("save", save, 3)
    measure("resume", lambda: load_checkpoint(optimizer, folder / "checkpoint"), 3)
    return figures | {"weights": sum(weight.numel() for weight in policy.parameters())}


def model_figures(path, ranks):
    """The worst rank's."""
    with tempfile.TemporaryDirectory() as name, multiprocessing.get_context("spawn").Pool(ranks) as pool:
        for part in ("export", "checkpoint"):
            Path(name, part).mkdir()
        found = pool.starmap(rank_figures, [(rank, ranks, path, Path(name)) for rank in range(ranks)], chunksize=1)
    return {key: round(max(figures[key] for figures in found), 3) for key in found[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    parser.add_argument("--model", help="A model to measure, in place of the two random ones.")
    arguments = parser.parse_args()
    os.environ.update(loopback_only())
    by_model = {}
    for name in [arguments.model] if arguments.model else ["qwen3_moe"] if arguments.toy else MODELS:
        with tempfile.TemporaryDirectory() as folder:
            path = arguments.model or (write_family if arguments.toy else write_random)(folder, name)
            by_model[name] = model_figures(path, 2 if arguments.toy else 4)
        print(f"{name}: {by_model[name]}", flush=True)
    keys = (key for key in by_model[name] if key.endswith("_over_shard"))
    worst = {key: max(figures[key] for figures in by_model.values()) for key in keys}
    traced = toy_rooflines() if arguments.toy else rooflines(ROOFLINES)
    fused = {key: traced[key]["estimate_over_traced"] for key in ROOFLINES if key in traced}
    mfus = {f"roofline_mfu_{key}": figures["mfu"] for key, figures in traced.items()}
    print(json.dumps(worst | estimate_ratios(arguments.toy, fused) | mfus | {"models": by_model, "rooflines": traced}))


if __name__ == "__main__":
    main()
