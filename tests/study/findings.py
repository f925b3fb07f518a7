"""Tests the Akinator report's two findings on the starter policy, and trains a pretrained model on a real table."""

from collections import defaultdict
from unittest import mock

import numpy as np

from counterturn.actors.inference.engine import SELF_CHECK
from counterturn.actors.inference.hf import decoding
from counterturn.actors.inference.hf import engine as embedded_engine

from study.settings import ARMS, BASELINE, SETTINGS
from study.training import over_seeds, tuned_rate
from support.commands import here

PENALTY = 1.5
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = "sex,race,relationship,occupation"


def _baseline(folder):
    rate = tuned_rate(folder, "akinator", BASELINE)
    return [*SETTINGS["akinator"].common(folder / "starts"), *ARMS[BASELINE], f"learner.lr={rate}"]


def without_cost(folder):
    """Trains the baseline without a cost for each question, and returns its runs."""
    return over_seeds("akinator", [*_baseline(folder), "env.question_cost=0"], folder / "free")


def penalised_decode(model, requests, *rest):
    """Decodes with a presence penalty, which no recipe can ask for."""
    if requests[0].episode == SELF_CHECK:  # It would notice the penalty, and stop the run.
        return decoding.decode(model, requests, *rest)
    # `sample` gets only each row's random number, so the row's request is found from the numbers that its seed gives.
    owners = {
        number: index
        for index, request in enumerate(requests)
        for number in np.random.default_rng(request.seed).random(request.max_tokens)
    }
    said, plain = defaultdict(set), decoding.sample

    def sample(logits, settings, uniforms):
        rows, logits = [said[owners[number]] for number in uniforms], logits.clone()
        for row, seen in enumerate(rows):
            logits[row, list(seen)] -= PENALTY
        tokens, logprobs = plain(logits, settings, uniforms)
        for seen, token in zip(rows, tokens, strict=True):
            seen.add(token)
        return tokens, logprobs

    with mock.patch.object(decoding, "sample", sample):
        return decoding.decode(model, requests, *rest)


def with_penalty(folder):
    """Trains the baseline with a presence penalty in the sampler, and returns its runs."""
    keys = _baseline(folder)
    with mock.patch.object(embedded_engine, "decode", penalised_decode):
        return over_seeds("akinator", keys, folder / "penalty")


def on_table(folder, table):
    """Warm-starts and trains the pretrained model on `table`, the UCI Adult table with a header line."""
    start, out = folder / "starts" / "pretrained", folder / "pretrained"
    game = [f"env.data={table}", f"env.columns={COLUMNS}", "env.question_cost=0.02", "sampling.max_tokens=48"]
    if not (start / "model").exists():
        keys = ["steps=30", "rollout.groups=3", "rollout.group_size=3", "learner.lr=3e-4", "learner.schedule=linear"]
        here(
            "sft", "akinator", *game, f"model.path={PRETRAINED}", "env.silence=0.1", *keys, "--out", start, "--json"
        ).json()
    keys = ["steps=8", "rollout.groups=3", "rollout.group_size=6", "learner.lr=3e-5", "eval.every=8"]
    keys += ["eval.episodes=64", "checkpoint.every=0", f"model.path={start / 'model'}", *ARMS["infopo"]]
    here("train", "akinator", *game, *keys, "--out", out, "--debug", "--json").json()
    return [out]
