"""Whole steps of our InfoPO against those of TRL's synchronous `GRPOTrainer`, for each generated token.

Both run in this process, in float32, on the same number of threads, and play the same tasks under the same limits. TRL
generates by itself and runs its own tool-calling loop, with the fastest of its ways to generate and its best
micro-batch, which `--tune` measures. Our steps include the weight sync, the self-check and storing the episodes. Each
side's first step warms up and is not counted.

Two things are not as a user of TRL would have them. Its loop goes on only after a tool call, which these models rarely
write and their templates cannot show. So every reply is parsed as a call, whose result is shown as a user's message.
And it has no vLLM, whose CPU back end fails on TRL's first weight update. vLLM would keep the KV cache between turns,
so `with_our_rollouts` gives the ratio if TRL's rollouts were as fast as ours. That matters most in `long`: its replies
have at most 4 tokens, so TRL's rollouts are mostly the prefill of each turn, and longer replies would lower the ratio.

The sides must agree in their turns, in their tokens a turn, and in how an episode is rendered. One of TRL's batches
also goes through our GRPO, on the tree and flat, and each gradient must have the norm of TRL's. The flat side is the
tests' reference, which like our flat path takes one episode at a time and computes logits only where they are scored.
`grpo_tree` and `grpo_flat` are the ratios with that one update in place of all that follows our rollouts.
"""

import argparse
import json
import shlex
import sys
import time
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import torch

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.actors.inference.engine import use_threads
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.plan import make_plan
from counterturn.credit.combine import CreditPipeline
from counterturn.envs import Environment
from counterturn.envs.benchmarks.akinator.languages import LANGUAGES
from counterturn.envs.core.speech import spoken
from counterturn.envs.hosting.plugins import ENVIRONMENTS
from counterturn.learner.options.loss import LossOptions

from support import help_desk
from support.flat import flat_backward
from support.learning import load_chat, make_learner
from support.models import plain_model
from support.timing import timed_steps, total
from support.trl_peer import GENERATION, trl_steps

SMOLLM2 = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct rollout.groups=1 steps=6"
HELP_DESK = shlex.quote(f"env.name={help_desk.__file__}:HelpDesk")
COMMON = "credit.method=infopo learner.lr=1e-6 eval.every=0 checkpoint.every=0"
TOY = "model.path=builtin:starter steps=2 rollout.groups=1 rollout.group_size=4 rollout.max_turns=2"
AGREEMENT = 1.25
"""The sides draw different random numbers, so their turns and their tokens a turn may differ by this factor."""


@dataclass(frozen=True)
class Workload:
    """A recipe with its keys, and the settings with which TRL is fastest on it."""

    recipe: str
    keys: str
    generation: str
    micro_batch: int
    toy: str = ""
    """Further keys for `--toy`."""


WORKLOADS = {
    "starter": Workload("demo", "steps=6 rollout.max_turns=7", "static", 8),
    "smollm2": Workload("demo", f"{SMOLLM2} rollout.max_turns=3", "continuous", 2),
    "long": Workload(
        "akinator",
        f"{SMOLLM2} {HELP_DESK} rollout.group_size=4 rollout.max_turns=16 sampling.max_tokens=4",
        "continuous",
        1,
        toy="env.tools=1 sampling.max_tokens=32",
    ),
}


def play_trl(plan, threads, generation, micro_batch):
    """TRL's timed steps on the plan's environment."""
    env = plan.recipe.env

    def is_last(text):
        return env.name == "akinator" and bool(LANGUAGES["en"].guesses(spoken(text)))

    use_threads(threads)  # A new thread, such as that of continuous batching, takes the count that was set last.
    chat = load_chat(plan.recipe.model.path)
    return trl_steps(plan, chat, lambda: env.build(ENVIRONMENTS, Environment), is_last, generation, micro_batch)


def per_token(lines):
    """The seconds of a step, of its rollouts and of all the rest, for each generated token."""
    step, rollout = (total(lines, key) / total(lines, "sampled_tokens") for key in ("seconds", "rollout_seconds"))
    return {"step": step, "rollout": rollout, "update": step - rollout}


def grpo_updates(path, line):
    """The seconds a token of our GRPO on the batch of a line of TRL's: on the tree, and on the flat path."""
    methods, loss = CreditPipeline({}), LossOptions(importance_cap=1.0)
    learner, model, chat = make_learner(path, methods, loss=loss), plain_model(path), load_chat(path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def flat():
        flat_backward(model, line["groups"], chat, methods, loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        return norm

    seconds = {}
    for name, update in (("tree", lambda: learner.step(line["groups"], 1, 1).grad_norm), ("flat", flat)):
        began = time.perf_counter()
        norm = update()
        seconds[name] = (time.perf_counter() - began) / line["sampled_tokens"]
        assert abs(norm / line["grad_norm"] - 1) < 0.01, f"The {name} norm is {norm}, and TRL's {line['grad_norm']}."
    return seconds


def compare(name, plan, threads, generation, micro_batch, agreement):
    sides = {"ours": timed_steps(plan, in_process=True), "TRL": play_trl(plan, threads, generation, micro_batch)}
    grpo = grpo_updates(plan.recipe.model.path, sides["TRL"][0])

    episodes, work = plan.recipe.rollout.groups * plan.recipe.rollout.group_size, []
    for side, lines in sides.items():
        turns = total(lines, "turns") / len(lines)
        length = total(lines, "sampled_tokens") / total(lines, "turns") / episodes
        work.append((turns, length))
        times = (f"{key} {value * 1e3:.3f}" for key, value in per_token(lines).items())
        print(name, side, *times, f"ms a token;  {turns:.2f} turns of {length:.1f} tokens", sep="  ")
    print(
        name, "our GRPO's update", *(f"{key} {value * 1e3:.3f}" for key, value in grpo.items()), "ms a token", sep="  "
    )
    assert all(max(both) / min(both) <= agreement for both in zip(*work, strict=True)), "The sides' work differs."

    ours, theirs = map(per_token, sides.values())
    steps = [per_token([trl])["step"] / per_token([own])["step"] for own, trl in zip(*sides.values(), strict=True)]
    result = {
        "speedup_over_trl": theirs["step"] / ours["step"],
        "worst_step": min(steps),
        "rollout_speedup": theirs["rollout"] / ours["rollout"],
        "update_speedup": theirs["update"] / ours["update"],
        "with_our_rollouts": (ours["rollout"] + theirs["update"]) / ours["step"],
        "grpo_tree": theirs["step"] / (ours["rollout"] + grpo["tree"]),
        "grpo_flat": theirs["step"] / (ours["rollout"] + grpo["flat"]),
    }
    return {key: round(value, 3) for key, value in result.items()}


def tune(name, plan, threads):
    """Times TRL's rollouts with each way to generate, and in the same runs its updates with each micro-batch."""
    episodes = plan.recipe.rollout.groups * plan.recipe.rollout.group_size
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 64) if episodes % size == 0]
    for _, generation, size in zip(range(max(len(GENERATION), len(sizes))), cycle(GENERATION), cycle(sizes)):
        own = per_token(play_trl(plan, threads, generation, size))
        rollout, update = own["rollout"] * 1e3, own["update"] * 1e3
        print(name, f"{generation} {rollout:.3f}", f"micro-batch of {size} {update:.3f}", "ms a token", sep="  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--generation", choices=GENERATION, help="TRL's, in place of the workload's.")
    parser.add_argument("--micro-batch", type=int, help="TRL's, in episodes, in place of the workload's.")
    parser.add_argument("--tune", action="store_true", help="Times TRL alone, with each generation and micro-batch.")
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    threads = 1 if arguments.toy else torch.get_num_threads()  # Our pools take this count too.
    use_threads(threads)
    results = {}
    for name in arguments.workload or (["smollm2", "long"] if arguments.toy else WORKLOADS):
        own = WORKLOADS[name]
        keys = f"{COMMON} {own.keys} {TOY} {own.toy}" if arguments.toy else f"{COMMON} {own.keys}"
        plan = make_plan(load_recipe(own.recipe, [*shlex.split(keys), *arguments.overrides]), training=True)
        if arguments.tune:
            tune(name, plan, threads)
            continue
        # What continuous batching samples depends on when its thread gets the requests, and a test must not.
        generation = arguments.generation or ("generate" if arguments.toy else own.generation)
        settings = generation, arguments.micro_batch or own.micro_batch
        results[name] = compare(name, plan, threads, *settings, agreement=4 if arguments.toy else AGREEMENT)
    headlines = {"speedup_over_trl": "smollm2", "speedup_over_trl_long": "long"}
    print(
        json.dumps({key: results[of]["speedup_over_trl"] for key, of in headlines.items() if of in results} | results)
    )


if __name__ == "__main__":
    main()
