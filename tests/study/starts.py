"""Builds warm starts by supervised training. Usage: python tests/study/starts.py NAME FOLDER

`returns` gives the policy `builtin:returns`, and `longqa` the one that the study builds for itself.
"""

import json
import random
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.envs.benchmarks.returns.game import ORDERS, REMEDIES, WRITES, Returns

from support.commands import here

GUIDANCE = {"cue": "Progress?", "then": "Act."}
"""Self-Guide's prompts, kept short since each turn has both."""


def label(messages):
    """Returns Self-Guide's label for a conversation: whether the remedy that was just given is the prescribed one."""
    said = [message["content"] for message in messages]
    if len(said) < 6 or said[-2] not in WRITES:
        return "neutral"
    reason, order = said[-5].split()[-1].rstrip("."), said[-3].split()[-1]
    return "positive" if said[-2] == REMEDIES[reason][ORDERS.index(order)] else "negative"


def demonstration(game, task, seed):
    """Returns a demonstration of `returns`. One in three has a label before each action."""
    seen, plain, messages, done = game.reset(task, seed).messages, [], [], False
    while not done:
        plain += seen
        messages += seen
        if seed % 3 == 0:
            messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n\n{GUIDANCE['cue']}"}
            messages += [{"role": "assistant", "content": label(plain)}, {"role": "user", "content": GUIDANCE["then"]}]
        action = {"role": "assistant", "content": game.demonstrate(plain, seed * 100 + len(plain))}
        plain.append(action)
        messages.append(action)
        step = game.step(action)
        seen, done = step.observation, step.done
    return messages


def returns(out):
    """Trains a policy that can play `returns` with Self-Guide's guidance and without."""
    game, rng, data = Returns(), random.Random(0), out.with_suffix(".jsonl")
    tasks = game.tasks("train")
    data.parent.mkdir(parents=True, exist_ok=True)
    data.write_text(
        "".join(f"{json.dumps({'messages': demonstration(game, rng.choice(tasks), n)})}\n" for n in range(3000))
    )
    sizes = ["sft.scratch.layers=2", "sft.scratch.width=64", "sft.scratch.heads=4", "sft.scratch.context=1024"]
    keys = ["steps=400", "rollout.groups=12", "rollout.group_size=1", "learner.lr=1e-2", "learner.warmup=20"]
    here(
        "sft",
        "returns",
        f"sft.data={data}",
        "model.path=",
        "sft.save_dtype=bfloat16",
        *sizes,
        *keys,
        "--out",
        out,
        "--json",
    ).json()


def longqa(out):
    """Trains a policy for generated questions of three hops, unless `out` has it."""
    if not (out / "model").exists():
        keys = ["env.shortcuts=[]", "env.hops=3", "env.demo_slip=0.3"]
        here("sft", "longqa-starter", *keys, "--out", out, "--json").json()


if __name__ == "__main__":
    {"returns": returns, "longqa": longqa}[sys.argv[1]](Path(sys.argv[2]).resolve())
