"""Builds the warm starts by supervised training. All the arms of a setting begin from the same one."""

import json
import random

from counterturn.envs.benchmarks.akinator.game import Akinator

from study.settings import GUIDANCE
from support.commands import here

SHORT = ["rollout.groups=8", "rollout.group_size=3", "learner.schedule=linear"]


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


def _guided(starts):
    """Returns `sft`'s arguments. Half of the games have guidance, so that the policy can play with it and without."""
    game, rng, path = Akinator(silence=0.1), random.Random(0), starts / "guided.jsonl"
    lines = [{"messages": guided_messages(game, rng.choice(game.tasks("train")), seed)} for seed in range(3600)]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return ["akinator", f"sft.data={path}", "steps=150", "learner.lr=1e-3", "learner.warmup=10", *SHORT]


def _hasty(starts):
    return ["akinator", "env.haste=0.9", "env.silence=0.1", "steps=80", "learner.lr=3e-4", *SHORT]


def _reader(starts):
    return ["longqa-starter", "env.shortcuts=[]"]


def build(starts, name):
    """Trains the named warm start, unless it exists."""
    starts.mkdir(parents=True, exist_ok=True)
    if not (starts / name / "model").exists():
        arguments = {"guided": _guided, "hasty": _hasty, "reader": _reader}[name](starts)
        here("sft", *arguments, "--out", starts / name, "--json").json()
