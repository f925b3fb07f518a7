"""Runs the learner's step of a GPU recipe at its real size on fake tensors, and finds its peak memory.

The step is the product's own: bfloat16, FSDP2 among the recipe's ranks on torch's fake process group, FlashAttention,
the GPU's tiles of the LM head, and AdamW. The optimiser's state and an earlier micro-batch's gradient are in place.
"""

import functools
import gc
import re
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from counterturn.cluster.config.loader import BUILT_IN
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.capacity import UNLIMITED
from counterturn.cluster.planning.memory import GIB, rank_memory
from counterturn.cluster.planning.memory_fit import RESERVE, PlanMemory
from counterturn.cluster.planning.model_sizes import ModelSizes
from counterturn.cluster.planning.placement import place
from counterturn.cluster.planning.rank_work import RankWork
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Head
from counterturn.credit.methods.infopo import InfoPO
from counterturn.learner.model import lm_head
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.sharding import empty_model_to_train
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.training.flops import FlopCounts
from counterturn.learner.training.step import Learner
from counterturn.learner.tree.attention_varlen import COPIES_PER_NODE

from support.fake_tensors import fake_memory
from support.flash import as_on_gpu
from support.fused_kernels import scheduled_kernels
from support.real_sizes import CONFIGS, write_config
from support.roofline import PEAK
from support.workloads import PLACEHOLDER, Workload

EPISODES, TURNS, OBSERVATION = 64, 2, 6
GIB_OF = {"80 GB": 79.1, "24 GB": 22.0}
"""What CUDA finds of the smallest cards that are sold under these sizes, such as an L4."""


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


def gpu_bytes(name):
    """Returns the size of the GPUs that a recipe names."""
    return GIB_OF[re.search(r"GPUs? of (\d+ GB)", (BUILT_IN / f"{name}.toml").read_text())[1]] * GIB


def fullest_group(work, top_tokens):
    """Returns a chat, and a group that keeps the most tokens alive, of which as many as can be are scored.

    If those fit one pass, its episodes share a prompt that is just so long that attention makes the most copies of keys
    that it ever does. If not, it is walked: two of the longest episodes part near their end, so that the whole path is
    open and gets gradients. On the flat path all episodes are the longest.
    """
    if work.attention != "tree":
        episodes, prompt, length = work.tokens // work.longest, 8, work.longest - 8
    elif work.tokens > work.budget:
        episodes, prompt, length = 2, work.longest - work.budget // 8, work.budget // 8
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


@contextmanager
def fake_learner(path, work, use, loss, heads=()):
    """Yields one rank's learner with the settings `use`, and its `FakeMemory`. The caller gives the learner a chat."""
    methods = {f"head{index}": Labelling(head) for index, head in enumerate(heads)}
    methods = CreditPipeline(methods | ({"infopo": InfoPO(placeholder=PLACEHOLDER)} if work.probes else {}))
    options = replace(work.options, token_budget=use.token_budget, compile=work.fused)
    count = 2 if work.reference and not options.lora else 1
    models = [empty_model_to_train(path, work.dtype, options) for _ in range(count)]
    with as_gpu_rank(options), fake_memory() as memory, scheduled_kernels(memory) if work.fused else nullcontext():
        policy = Policy(models[0], "cpu", work.dtype, options, methods.heads)
        policy.use_memory(use)
        policy.fusion.on = work.fused
        reference = policy.without_adapter if work.reference else None
        if models[1:]:
            reference = Policy(models[1], "cpu", work.dtype, options).requires_grad_(False)
        learner = Learner(policy, None, methods, options, loss, reference=reference)
        for weight in learner.optimizer.parameters.values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            learner.optimizer.adam.state[weight] = moments | {"step": torch.zeros(())}
        yield learner, memory


def peak_of_step(learner, memory, chat, group):
    """Returns the most bytes of tensors that the rank holds during a step on the group, and the step's sums."""
    learner.chat = chat
    for weight in learner.optimizer.parameters.values():
        weight.grad = torch.zeros_like(weight)
    gc.collect(1)
    memory.peak = memory.held
    sums = learner.step([group], 1, 1).sums
    assert all(weight.grad is None for weight in learner.optimizer.parameters.values()), "No update was applied."
    return memory.peak, sums


@functools.cache
def traced_peak(path, work, use, loss, heads):
    """Returns the peak of the fullest step, and the most tokens that were alive in it."""
    chat, group = fullest_group(work, loss.top_tokens)
    with fake_learner(path, work, use, loss, heads) as rank:
        peak, sums = peak_of_step(*rank, chat, group)
    assert sums["tree_tokens"] > 0.98 * max(work.budget, work.longest)
    return peak, sums["tree_tokens"]


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def _path_of(model):
    return write_config(model, Path(_folder().name)) if model in CONFIGS else model


def on_its_gpu(name, overrides=(), fused=False):
    """Returns a recipe, a rank's work, and the settings that it would choose on the GPU that the recipe names."""
    recipe = load_recipe(name, overrides)
    recipe = replace(recipe, model=replace(recipe.model, path=_path_of(recipe.model.path)))
    placement = place(recipe, UNLIMITED, training=True)
    memory = PlanMemory(SimpleNamespace(recipe=recipe, placement=placement, max_context=recipe.rollout.max_context))
    use = memory.use_of(gpu_bytes(name) - RESERVE, fused)
    work = replace(RankWork.of(recipe, "cuda", recipe.rollout.max_context), fused=fused)
    return recipe, work.with_options(token_budget=use.token_budget), use._replace(schedule=tuple(use.schedule))


def estimated_peak(path, work, use, tokens):
    """Returns the estimate for so many tokens alive at once, with what the settings `use` then recompute."""
    recomputed = next((recomputed for most, recomputed in use.schedule if tokens <= most), None)
    return rank_memory(ModelSizes.of(path), replace(work, alive=tokens, recomputed=recomputed)).peak


def estimated_and_traced(name, overrides=()):
    """Returns both peaks of a recipe's plain path, in GiB. Recipes that take the same memory share one trace."""
    recipe, work, use = on_its_gpu(name, overrides)
    if work.attention == "tree" and work.tokens > work.budget:  # A walk's probes are scored apart, in less memory.
        work = replace(work, probes=False)
    alike = work.with_options(lr=LearnerOptions.lr, minibatches=min(2, work.options.minibatches))
    heads = tuple(recipe.credit_pipeline.heads.values())
    traced, tokens = traced_peak(recipe.model.path, alike, use, recipe.loss, heads)
    return estimated_peak(recipe.model.path, work, use, tokens) / GIB, traced / GIB


def roofline(name, overrides, workload, fused):
    """Returns the roofline of one rank's step on a group, with the settings that the recipe gets on its GPU.

    Recomputation counts as time, and not as useful FLOPs. The fused path's memory is held to its estimate too.
    """
    recipe, work, use = on_its_gpu(name, overrides, fused)
    path, shown, fullest = recipe.model.path, workload.build(), fullest_group(work, 0)
    with fake_learner(path, work, use, recipe.loss) as (learner, memory):
        memory.counts_work = True
        peak, sums = peak_of_step(learner, memory, *shown)
        done, recomputed = memory.work, learner.policy.checkpointing.for_tokens(sums["tree_tokens"])
        figures = {"peak_gib": peak / GIB}
        if fused:
            traced, full = peak_of_step(learner, memory, *fullest)
            figures["estimate_over_traced"] = estimated_peak(path, work, use, full["tree_tokens"]) / traced
    useful = FlopCounts.of(learner.policy.model).of_step(sums) / PEAK
    seconds = sum(done.seconds().values())
    return figures | {
        "mfu": useful / seconds,
        "mfu_with_products_bytes": useful / (seconds + done.memory_bound),
        **{f"{kind}_seconds": value for kind, value in done.seconds().items()},
        "kernels": done.kernels,
        "tokens": sums["tree_tokens"],
        "token_budget": use.token_budget,
        "checkpointed_layers": recomputed.layers,
        "repeated_attentions": recomputed.attentions,
    }


def estimate_ratios(toy, fused):
    """Returns the lowest and the highest ratio of the estimate to the traced peak, and that of each GPU recipe.

    With `toy` it traces one recipe. `fused` has more ratios to count, which are those of fused paths.
    """
    peaks = {name: estimated_and_traced(name) for name in (["infopo-akinator-24gb"] if toy else gpu_recipes())}
    ratios = {f"estimate_over_traced_{name}": estimated / traced for name, (estimated, traced) in peaks.items()}
    ratios |= {f"estimate_over_traced_fused_{name}": ratio for name, ratio in fused.items()}
    return {"estimate_over_traced": min(ratios.values()), "estimate_over_traced_highest": max(ratios.values())} | ratios
