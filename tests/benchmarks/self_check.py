"""How often the self-check stops a healthy run of SmolLM2-135M in bfloat16, and how many planted faults it catches.

The sampler is the embedded engine: bfloat16 weights and activations, a token at a time from its cache. The learner has
float32 weights and residuals under autocast, and scores a whole tree. So the two round differently. Between checks the
learner takes a real optimiser step and broadcasts its weights. Runs with prompts of their own are checked side by side.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.actors.inference.engine import EngineOptions
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.rpc.callers import LockstepBatcher
from counterturn.actors.weight_sync.broadcast import Channel, Rendezvous
from counterturn.cluster.config.parse import MODELS
from counterturn.cluster.runtime.local_ray import environment, loopback_only
from counterturn.cluster.training.self_check import SelfCheck, require_checksum
from counterturn.envs import RunError
from counterturn.learner.model.loading import load_tokenizer, trained_weights
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import OptimizerOptions, PolicyOptions
from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.training.optimizer import Optimizer
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPE = torch.bfloat16
TEMPERATURES = (1.0, 1.0, 1.0, 0.6)
"""Of the healthy runs, in turn."""
WRONG_TEMPERATURES = (0.6, 0.8, 1.25, 1.5)
"""The sampler's, where the learner has 1."""
PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()


@contextmanager
def fast_products():
    """Multiplies bfloat16 matrices with the float32 kernel, on a CPU that has no bfloat16 instructions.

    torch's fallback there is ten times slower. Like it, this takes bfloat16 inputs, sums in float32 and rounds once.
    """

    def mm(left, right):
        kind = torch.float32 if left.dtype == DTYPE else left.dtype
        return torch.mm(left.to(kind), right.to(kind), out=left.new_empty(0, dtype=kind)).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        with warnings.catch_warnings(action="ignore"):  # torch warns when one of its kernels is replaced.
            library.impl("mm", mm, "CPU")
    yield


class Pair:
    """A learner and a replica in this process, joined by the product's broadcast."""

    def __init__(self, path):
        self.engine = EmbeddedEngine(EngineOptions(path=path, device="cpu", dtype=DTYPE, max_context=512, threads=1))
        self.policy = Policy.load(path, "cpu", DTYPE, PolicyOptions())
        self.optimizer = Optimizer(self.policy, OptimizerOptions(lr=1e-5))
        self.manifest = [(name, tuple(own.shape)) for name, own in trained_weights(self.policy.model).items()]
        self.prose = load_tokenizer(path).encode(PROSE, verbose=False)
        self.version = 0
        self.rng = random.Random(0)

    async def join(self, folder):
        rendezvous = Rendezvous(f"{folder}/rendezvous", 2, 600)
        joining = asyncio.to_thread(Channel, rendezvous, 0, "gloo", DTYPE)
        self.channel, _ = await asyncio.gather(joining, self.engine.join(rendezvous, 1))

    async def update(self):
        """Trains on a piece of prose, sends the weights and compares the checksums."""
        start = self.rng.randrange(len(self.prose) - 32)
        text = TokenSequence.of(self.prose[start : start + 8], self.prose[start + 8 : start + 32])
        self.policy(TrainPass([text])).logprobs.mean().neg().backward()
        self.optimizer.step(1, 1)
        self.version += 1
        sending = asyncio.to_thread(self.channel.send, self.manifest, self.policy.full_weights())
        held, sent = await asyncio.gather(self.engine.receive(self.manifest, self.version), sending)
        require_checksum("The replica", self.version, held, sent)

    def new_check(self, temperature=1.0):
        return SelfCheck(self.policy.model.config.vocab_size, 512, temperature, DTYPE, self.rng.getrandbits(32))

    async def score(self, texts, temperature=1.0):
        return [own.logprobs.tolist() for own in score_sequences(self.policy, texts, 2048, temperature)]

    async def check(self, check, **sampler_settings):
        async def sample(requests):
            return [await self.engine.generate([replace(own, **sampler_settings) for own in requests])]

        await check.run(self.version, ["The replica"], sample, self.score)


def in_one_batch(function):
    """Makes a batcher's target that joins the members' lists, calls `function` once and splits its results."""

    async def target(lists):
        results = iter(await function([item for own in lists for item in own]))
        return [[next(results) for _ in own] for own in lists]

    return target


async def healthy_checks(pair, runs, updates, temperature, counts, gaps):
    """Checks `runs` runs after each of `updates` updates."""
    checks = [pair.new_check(temperature) for _ in range(runs)]
    generate = in_one_batch(pair.engine.generate)
    score = in_one_batch(partial(pair.score, temperature=temperature))

    async def one(run, batcher, first):
        async def sample(requests):
            counts["repeated"] += len(requests) > 1 and not first
            return [await batcher.call(run, generate, [replace(own, episode=f"run {run}") for own in requests])]

        try:
            found = await checks[run].run(pair.version, ["The replica"], sample, partial(batcher.call, run, score))
            gaps.append(found.gaps()[0] / checks[run].tolerance)
            worst_token = np.abs(found.learner - found.sampler)[..., 0].max()
            counts["worst_token_gap"] = max(counts["worst_token_gap"], worst_token)
        except RunError as error:
            print(error, flush=True)
            counts["false_stops"] += 1
        finally:
            counts["checks"] += 1
            batcher.leave()

    for update in range(updates):
        await pair.update()
        batcher = LockstepBatcher(runs)
        await asyncio.gather(*(one(run, batcher, update == 0) for run in range(runs)))
    print(f"{counts['checks']} checks, {counts['repeated']} repeated, {counts['false_stops']} false stops", flush=True)


async def stale_cache(pair, check, trial):
    with mock.patch.object(pair.engine._cache, "clear"):
        await pair.update()
    await pair.check(check)


async def skipped_weight(pair, check, trial):
    skipped = pair.rng.choice([name for name, shape in pair.manifest if len(shape) == 2])
    whole = pair.engine._channel.receive
    with mock.patch.object(
        pair.engine._channel, "receive", lambda manifest, _: (own for own in whole(manifest) if own[0] != skipped)
    ):
        await pair.update()
    await pair.check(check)


async def wrong_temperature(pair, check, trial):
    """Every other trial has it from the start of its run, where the tolerance is at its widest."""
    await pair.update()
    temperature = WRONG_TEMPERATURES[trial // 2 % len(WRONG_TEMPERATURES)]
    await pair.check(check if trial % 2 else pair.new_check(), temperature=temperature)


FAULTS = {stale_cache: "cache is stale", skipped_weight: "checksum is", wrong_temperature: "log-probabilities"}
"""Each with the words of the message that should stop the run."""


async def share_caught(pair, plant, trials):
    check, caught = pair.new_check(), 0
    for trial in range(trials):
        await pair.update()
        await pair.check(check)
        try:
            await plant(pair, check, trial)
        except RunError as error:
            caught += FAULTS[plant] in str(error)
    return caught / trials


async def measure(path, runs, updates, trials):
    pair, counts, gaps = Pair(path), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        await pair.join(folder)
        for temperature in TEMPERATURES:
            await healthy_checks(pair, runs, updates, temperature, counts, gaps)
        caught = {plant.__name__: await share_caught(pair, plant, trials) for plant in FAULTS}
    return {
        **{key: counts[key] for key in ("checks", "false_stops", "repeated")},
        "median_gap_over_tolerance": round(float(np.median(gaps)), 3),
        "worst_token_gap": round(float(counts["worst_token_gap"]), 3),
        "planted": trials * len(FAULTS),
        "caught": sum(caught.values()) / len(caught),
        **{f"caught_{name}": share for name, share in caught.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    sizes = (str(MODELS / "starter"), 1, 2, 1) if parser.parse_args().toy else (MODEL, 10, 50, 8)
    with environment(loopback_only()), fast_products():
        print(json.dumps(asyncio.run(measure(*sizes))))


if __name__ == "__main__":
    main()
