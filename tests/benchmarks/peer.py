"""Whole steps of our InfoPO against those of TRL's synchronous `GRPOTrainer`, for each generated token.

Both run in this process, on all cores, and play the demo's games with our engine, workers and sandbox. Our steps
include the weight update, the self-check and storing the episodes. Each side's first step warms up and is not counted.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

sys.path[0] = str(Path(__file__).parents[1])

from counterturn.actors.inference.engine import use_threads
from counterturn.cluster.planning.plan import make_plan
from counterturn.cluster.planning.task_sampler import training_requests
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.store.quarantine import TaskQuarantine
from counterturn.credit.combine import CreditPipeline
from counterturn.envs import Group
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.sequences import action_sequences

from support.flat import flat_backward
from support.learning import load_chat, make_learner
from support.models import plain_model
from support.timing import demo_plan, timed_steps, total

MODELS = {
    "starter": ["steps=13"],
    "smollm2": ["steps=2", "rollout.groups=1", "rollout.max_turns=4", "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"],
}
TOY = ["steps=2", "rollout.groups=2", "rollout.group_size=4", "rollout.max_turns=2"]


class Peer(TrainerCallback):
    """Plays TRL's batches, and times its steps."""

    def __init__(self, plan, pools, player, wait):
        self.plan, self.pools, self.player, self.wait = plan, pools, player, wait
        self.lines, self.batches = [], []

    def rollout(self, prompts, trainer):
        began, engine = time.perf_counter(), self.pools.replicas.actors[0].handle.actor._engine
        engine._model.load_state_dict(trainer.model.state_dict())
        self.wait(engine.sleep())  # Drops the old weights' cache.
        orders = training_requests(self.plan.recipe, self.plan.train_tasks, len(self.lines) + 1)
        batch = self.wait(self.player.play_batch(orders, self.plan.rollout_params(evaluating=False)))
        self.batches.append([Group.unpack(own.payload.result()) for own in batch.groups])
        episodes = [episode for group in self.batches[-1] for episode in group.episodes]
        assert len(episodes) == len(prompts)
        columns = {name: [] for name in ("prompt_ids", "completion_ids", "logprobs", "env_mask", "outcome")}
        for index, (episode, text) in enumerate(zip(episodes, action_sequences(episodes), strict=True)):
            episode.reward += index % 2  # No group ties, so that the gradients below can be compared.
            sampled = dict(zip(text.scored, (own for turn in episode.turns for own in turn.logprobs), strict=True))
            completion = range(text.scored[0], len(text.ids))
            columns["prompt_ids"].append(text.ids[: text.scored[0]].tolist())
            columns["completion_ids"].append(text.ids[text.scored[0] :].tolist())
            columns["logprobs"].append([sampled.get(position, 0.0) for position in completion])
            columns["env_mask"].append([int(position in sampled) for position in completion])
            columns["outcome"].append(episode.reward)
        tokens = batch.total.counts["sampled_tokens"]
        self.lines.append({"sampled_tokens": tokens, "rollout_seconds": time.perf_counter() - began})
        return columns

    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.lines[-1]["seconds"] = time.perf_counter() - self.began


@contextmanager
def served(recipe, runtime):
    """Starts the rollout pools, and yields them with a function that runs a coroutine beside them from plain code.

    That function raises the pools' error if they fail first, since the coroutine would wait for them for ever.
    """
    plan = make_plan(recipe, training=False)  # It runs an event loop of its own.

    async def serve():
        pools = ActorPools(plan, runtime)
        async with pools.running():
            await pools.wait_ready()
            opened.set_result(pools)
            await asyncio.Event().wait()  # Until the runner closes.

    def wait(awaitable):
        task = asyncio.ensure_future(awaitable, loop=runner.get_loop())
        runner.run(asyncio.wait([task, serving], return_when=asyncio.FIRST_COMPLETED))
        return (serving if serving.done() else task).result()

    with asyncio.Runner() as runner:
        opened, serving = runner.get_loop().create_future(), runner.get_loop().create_task(serve())
        yield wait(opened), wait


def trl_steps(plan, micro_batch):
    recipe = plan.recipe
    episodes = recipe.rollout.groups * recipe.rollout.group_size
    micro_batch = min(micro_batch, episodes)
    with (
        tempfile.TemporaryDirectory() as out,
        start_runtime(plan, debug=True) as runtime,
        served(recipe, runtime) as (pools, wait),
    ):
        peer = Peer(plan, pools, Dispatcher(plan, runtime, pools, TaskQuarantine()), wait)
        settings = GRPOConfig(
            out,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            loss_type="dapo",  # The mean over all action tokens, as ours is.
            learning_rate=recipe.learner.lr,
            lr_scheduler_type="constant",
            num_generations=recipe.rollout.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=episodes // micro_batch,
            max_steps=recipe.steps,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            plain_model(recipe.model.path),
            reward_funcs=lambda outcome, **_: outcome,
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": ["game"] * recipe.rollout.groups * recipe.steps}),
            processing_class=load_chat(recipe.model.path).tokenizer,
            rollout_func=peer.rollout,
            callbacks=[peer],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return peer, trainer.state.log_history[0]["grad_norm"]


def compare(name, overrides, micro_batch):
    plan = demo_plan(*MODELS[name], "learner.lr=1e-6", *overrides)
    ours = timed_steps(plan, in_process=True)
    peer, their_norm = trl_steps(plan, micro_batch)
    theirs, path = peer.lines[1:], plan.recipe.model.path

    our_norm = make_learner(path, CreditPipeline({})).step(peer.batches[0], 1, 1).grad_norm
    assert abs(our_norm / their_norm - 1) < 0.01, f"GRPO's gradient has the norm {our_norm}, and TRL's {their_norm}."
    flat, chat, began = plain_model(path), load_chat(path), time.perf_counter()
    flat_backward(flat, peer.batches[1], chat, CreditPipeline({}), LossOptions())
    flat_update = (time.perf_counter() - began) / theirs[0]["sampled_tokens"]

    def per_token(lines):
        step, rollout = (total(lines, key) / total(lines, "sampled_tokens") for key in ("seconds", "rollout_seconds"))
        return {"step": step, "rollout": rollout, "update": step - rollout}

    ours, theirs = per_token(ours), per_token(theirs)
    for side, own in (("ours", ours), ("TRL", theirs), ("our flat GRPO", {"update": flat_update})):
        print(name, side, *(f"{key} {value * 1e3:.3f}" for key, value in own.items()), "ms a token", sep="  ")
    result = {f"{key}_speedup": theirs[key] / ours[key] for key in ("rollout", "update")}
    result |= {
        "speedup_over_trl": theirs["step"] / ours["step"],
        "update_speedup_over_flat": flat_update / ours["update"],
    }
    return {key: round(value, 3) for key, value in result.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's, in episodes.")
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    use_threads(1 if arguments.toy else os.cpu_count())
    models = arguments.model or (["starter"] if arguments.toy else MODELS)
    overrides = TOY * arguments.toy + arguments.overrides
    results = {name: compare(name, overrides, arguments.micro_batch) for name in models}
    print(json.dumps({"speedup_over_trl": min(own["speedup_over_trl"] for own in results.values())} | results))


if __name__ == "__main__":
    main()
