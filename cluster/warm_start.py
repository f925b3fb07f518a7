"""Supervised training on an environment's demonstrations or on transcripts, in this process."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from counterturn.cluster.curve import draw_curves
from counterturn.cluster.display import displaying, warn
from counterturn.cluster.familiarity import KEY, note_words
from counterturn.cluster.offline_credit import tokenize_transcripts
from counterturn.cluster.options import Recipe
from counterturn.cluster.orders import Share, training_orders
from counterturn.cluster.placement import choose_device
from counterturn.cluster.play import demonstrate
from counterturn.cluster.run_folder import RunFolder
from counterturn.cluster.stage import Stage, staged
from counterturn.envs.episode import Episode
from counterturn.envs.errors import require
from counterturn.envs.transcripts import read_transcripts
from counterturn.learner.chat import Chat
from counterturn.learner.export import export_adapter, export_model
from counterturn.learner.imitation import imitate
from counterturn.learner.muon import Muon
from counterturn.learner.optimizer import Optimizer
from counterturn.learner.policy import Policy
from counterturn.learner.scratch import write_untrained

CORPUS_STEPS = 50
"""A tokenizer made from scratch is fitted to the episodes of so many steps."""


def _demonstrations(recipe: Recipe, stage: Stage) -> Callable[[int], list[Episode]]:
    tasks = stage.shares(recipe.split, weighted=True)
    require(tasks, f"The environment has no task in env.split={recipe.split}.")

    def batch(step: int) -> list[Episode]:
        orders = training_orders(recipe, tasks, step)
        groups = (demonstrate(stage, order, recipe.rollout.max_turns) for order in orders)
        return [episode for group in groups for episode in group.episodes]

    return batch


def _transcripts(recipe: Recipe, episodes: list[Episode]) -> Callable[[int], list[Episode]]:
    size = min(len(episodes), recipe.rollout.groups * recipe.rollout.group_size)
    singly = replace(
        recipe, rollout=replace(recipe.rollout, groups=size), learner=replace(recipe.learner, minibatches=1)
    )
    return lambda step: [episodes[order.task] for order in training_orders(singly, [Share(range(len(episodes)))], step)]


def warm_start(recipe: Recipe, out: Path) -> dict[str, Any]:
    began, run = time.perf_counter(), RunFolder(out)
    run.require_fit(recipe, "sft")
    device = choose_device(recipe, "sft")
    require(
        not (recipe.sft.scratch and recipe.learner.lora), "sft.scratch trains every weight: set learner.lora_rank=0."
    )
    if recipe.learner.sharded:
        warn("sft keeps the whole model on one device, whatever learner.ranks and learner.cpu_offload say.")
    if recipe.combination.guidance:
        warn("sft teaches the actions alone, and not the guidance that credit.method asks for before them.")
    with ExitStack() as stack:
        transcripts = read_transcripts(recipe.sft.data, scored=False) if recipe.sft.data else []
        if transcripts:
            batch = _transcripts(recipe, [transcript.episode for transcript in transcripts])
        else:
            batch = _demonstrations(recipe, stack.enter_context(staged(recipe)))
        sample = [
            episode for step in range(1, (CORPUS_STEPS if recipe.sft.scratch else 1) + 1) for episode in batch(step)
        ]

        options = recipe.model
        if recipe.sft.scratch:
            options = replace(options, path=stack.enter_context(tempfile.TemporaryDirectory()))
            texts = (message["content"] for episode in sample for message in episode.messages())
            write_untrained(Path(options.path), recipe.sft.scratch, texts, recipe.seed)
        chat = Chat.load(options)
        unsharded = replace(recipe.learner, ranks=1, cpu_offload=False)
        policy = Policy.load(options.path, device, options.compute_dtype(device), unsharded, recipe.seed)
        config = policy.model.config
        if recipe.sft.scratch:
            setattr(config, KEY, "")
        tokenize_transcripts(transcripts, chat, config, recipe.rollout.window)
        optimizer = (Muon if recipe.sft.scratch else Optimizer)(policy, recipe.learner)

        stack.enter_context(run.opened(recipe, "sft"))
        with displaying(recipe.steps) as display:
            display.stage("imitating")
            for step in range(1, recipe.steps + 1):
                episodes = batch(step)
                if not transcripts:
                    for episode in episodes:
                        chat.tokenize(episode, window=recipe.rollout.window)
                note_words(config, (message for episode in episodes for message in episode.prompt))
                loss = imitate(policy, chat, episodes, recipe.learner.token_budget)
                line = {"step": step, "loss": loss, "grad_norm": optimizer.step(step, recipe.steps)}
                run.record(line)
                display.show(line)
        if policy.lora:
            with run.new_adapter() as folder:
                export_adapter(policy, folder)
        with run.new_model() as folder:
            export_model(policy, chat, folder, getattr(torch, recipe.sft.save_dtype))
        draw_curves(run.lines(), ("loss",), run.curve)
    return {
        "steps": recipe.steps,
        "seconds": time.perf_counter() - began,
        "loss": loss,
        "model": str(run.model),
        "curve": str(run.curve),
    }
