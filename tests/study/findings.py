"""Tests the Akinator report's two findings on the starter policy. docs/benchmarks/akinator.md has the results.

python tests/study/findings.py FOLDER
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.actors.inference.engine import SELF_CHECK
from counterturn.actors.inference.hf import decoding
from counterturn.actors.inference.hf import engine as embedded_engine
from counterturn.envs.benchmarks.akinator.game import Akinator

from study.starts import GUIDANCE
from support.commands import here, metrics
from support.tables import number, table, within

PENALTY = 1.5
KEYS = ["steps=20", "rollout.groups=8", "eval.every=20", "eval.episodes=200", "checkpoint.every=0"]


def guided_messages(game, task, seed):
    """Returns a demonstration. With an odd seed, a label before each action says if the last question helped."""
    guided, seen, label, done = seed % 2, game.reset(task, seed).messages, "neutral", False
    messages = []
    while not done:
        messages += seen
        if guided:
            messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n\n{GUIDANCE['cue']}"}
            messages += [{"role": "assistant", "content": label}, {"role": "user", "content": GUIDANCE["then"]}]
        messages.append({"role": "assistant", "content": game.demonstrate(messages, seed * 100 + len(messages))})
        step = game.step(messages[-1])
        seen, label, done = step.observation, "positive" if step.info.get("bits") else "negative", step.done
    return messages


def warm_start(out):
    """Fine-tunes the starter policy on demonstrations, of which half have Self-Guide's labels."""
    game, rng, data = Akinator(silence=0.1), random.Random(0), out.with_suffix(".jsonl")
    lines = [{"messages": guided_messages(game, rng.choice(game.tasks("train")), seed)} for seed in range(3600)]
    data.parent.mkdir(parents=True, exist_ok=True)
    data.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    keys = ["steps=150", "learner.lr=1e-3", "learner.warmup=10", "learner.schedule=linear", f"sft.data={data}"]
    here("sft", "akinator", *keys, "rollout.groups=8", "rollout.group_size=3", "--out", out, "--json").json()


def train(out, cost):
    """Trains GRPO on three seeds with this cost for each question, and returns each run's metrics."""
    flags = ["--over", "seed=1,2,3", "--out", out, "--debug", "--json"]
    start = f"model.path={out.with_name('start') / 'model'}"
    runs = here("sweep", "akinator", *KEYS, start, f"env.question_cost={cost}", *flags).json()["runs"]
    return [metrics(Path(run["folder"])) for run in runs]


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


def row(runs):
    """Returns how the runs' success, questions, mismatch KL and entropy changed."""

    def change(key, first=0):
        before, after = ([run[line][key] for run in runs] for line in (first, -1))
        return f"{number(fmean(before))} → {within(fmean(after), None if first else [min(after), max(after)])}"

    mismatch = fmean(line["mismatch_kl"] for run in runs for line in run[1:])
    return [change("eval_success"), change("eval_env_questions"), number(mismatch, ".1e"), change("entropy", 1)]


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if not (folder / "start" / "model").exists():
        warm_start(folder / "start")
    variants = {"A cost of 0.02 for each question": train(folder / "cost", 0.02), "No cost": train(folder / "free", 0)}
    with mock.patch.object(embedded_engine, "decode", penalised_decode):
        variants[f"The cost, and a presence penalty of {PENALTY}"] = train(folder / "penalty", 0.02)
    header = ["Run", "Success (range)", "Questions (range)", "Mean mismatch KL", "Entropy"]
    print(table(header, [[label, *row(runs)] for label, runs in variants.items()]))
