"""Runs the learner's step of a GPU recipe at its real size on fake tensors, and finds its peak memory.

The step is the product's own: bfloat16, FSDP2 among the recipe's ranks on torch's fake process group, FlashAttention,
the GPU's tiles of the LM head, and AdamW. The optimiser's state and an earlier micro-batch's gradient are in place.
"""

import functools
import gc
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from counterturn.cluster.config.loader import BUILT_IN
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.memory import GIB, RankWork, rank_memory
from counterturn.cluster.planning.model_sizes import ModelSizes
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.protocol import Head, Method
from counterturn.credit.methods.infopo import InfoPO
from counterturn.learner.model import lm_head
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.sharding import empty_model_to_train
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.training.step import Learner
from counterturn.learner.tree.attention_varlen import COPIES_PER_NODE

from support.fake_tensors import fake_memory
from support.flash import as_on_gpu
from support.real_sizes import CONFIGS, write_config
from support.workloads import PLACEHOLDER, Workload

EPISODES, TURNS, OBSERVATION = 64, 2, 6


@dataclass
class Labelling(Method):
    """Trains a recipe's auxiliary head, whose own method would need a real environment's episodes."""

    head: Head

    def auxiliary_head(self):
        return self.head

    def head_labels(self, group):
        return np.zeros((sum(len(episode.turns) for episode in group.episodes), len(self.head.classes)), np.int64)


def gpu_recipes():
    return [path.stem for path in sorted(BUILT_IN.glob("*.toml")) if load_recipe(path.stem).device == "cuda"]


def fullest_group(work, top_tokens):
    """Returns a chat, and a group that fills a pass with tokens of which as many as can be are scored.

    Its episodes share a prompt that is just so long that attention makes the most copies of keys that it ever does. If
    an episode may be longer than the budget, the group is one such episode. On the flat path all are the longest.
    """
    if work.tokens > work.options.token_budget or work.attention != "tree":
        episodes, prompt, length = work.tokens // work.longest, 8, work.longest - 8
    else:
        episodes = min(EPISODES, work.tokens // 128)
        prompt = (COPIES_PER_NODE - 1) * work.tokens // (episodes + 2)
        length = (work.tokens - prompt) // episodes
    action = (length - OBSERVATION * (TURNS - 1) + 1) // TURNS
    chat, group = Workload(
        episodes=episodes, prompt=prompt, turns=TURNS, action=action, observation=OBSERVATION
    ).build()
    for turn in (turn for episode in group.episodes for turn in episode.turns) if top_tokens else ():
        turn.top_ids, turn.top_logprobs = [[1] * top_tokens] * action, [[-9.0] * top_tokens] * action
    return chat, group


@contextmanager
def as_gpu_rank(options):
    """Makes this process the first of a learner's ranks, on the code paths of a GPU. All ranks have the same work."""

    def same_everywhere(values, value, group=None):
        values[:] = [value] * len(values)

    with as_on_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(lm_head.TILES, "cpu", lm_head.TILES["cuda"])
        patch.setattr(dist, "all_gather_object", same_everywhere)
        patch.setattr(dist, "broadcast_object_list", lambda *_, **__: None)  # This rank is the one that sends.
        if options.sharded:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=options.ranks)
        try:
            yield
        finally:
            if options.sharded:
                dist.destroy_process_group()


@functools.cache
def traced_peak(path, work, loss, heads):
    """Returns the most bytes of tensors that one rank holds during a step."""
    chat, group = fullest_group(work, loss.top_tokens)
    methods = {f"head{index}": Labelling(head) for index, head in enumerate(heads)}
    methods = CreditPipeline(methods | ({"infopo": InfoPO(placeholder=PLACEHOLDER)} if work.probes else {}))
    options = work.options
    count = 2 if work.reference and not options.lora else 1
    models = [empty_model_to_train(path, work.dtype, options) for _ in range(count)]
    with as_gpu_rank(options), fake_memory() as memory:
        policy = Policy(models[0], "cpu", work.dtype, options, methods.heads)
        reference = policy.without_adapter if work.reference else None
        if models[1:]:
            reference = Policy(models[1], "cpu", work.dtype, options).requires_grad_(False)
        learner = Learner(policy, chat, methods, options, loss, reference=reference)
        for weight in learner.optimizer.parameters.values():
            weight.grad = torch.zeros_like(weight)
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            learner.optimizer.adam.state[weight] = moments | {"step": torch.zeros(())}
        gc.collect(1)
        memory.peak = memory.held
        result = learner.step([group], 1, 1)
    assert result.sums["tree_tokens"] > 0.98 * work.tokens
    assert all(weight.grad is None for weight in learner.optimizer.parameters.values()), "No update was applied."
    return memory.peak


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def _path_of(model):
    return write_config(model, Path(_folder().name)) if model in CONFIGS else model


def estimated_and_traced(name, overrides=()):
    """Returns both peaks of a recipe, in GiB. Recipes that differ only in what takes no memory share one trace."""
    recipe = load_recipe(name, overrides)
    path = _path_of(recipe.model.path)
    work = RankWork.of(replace(recipe, model=replace(recipe.model, path=path)), "cuda", recipe.rollout.max_context)
    options = replace(work.options, lr=LearnerOptions.lr, minibatches=min(2, work.options.minibatches))
    alike = replace(work, options=options, longest=work.tokens if work.attention == "tree" else work.longest)
    traced = traced_peak(path, alike, recipe.loss, tuple(recipe.credit_pipeline.heads.values()))
    return rank_memory(ModelSizes.of(path), work).peak / GIB, traced / GIB


def estimate_ratios(toy=False):
    """Returns the lowest and the highest ratio of the estimate to the traced peak, and that of each GPU recipe.

    With `toy` it traces one recipe.
    """
    peaks = {name: estimated_and_traced(name) for name in (["infopo-akinator-24gb"] if toy else gpu_recipes())}
    ratios = {f"estimate_over_traced_{name}": estimated / traced for name, (estimated, traced) in peaks.items()}
    return {"estimate_over_traced": min(ratios.values()), "estimate_over_traced_highest": max(ratios.values())} | ratios
