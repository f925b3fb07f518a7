"""What each of two ranks that share their passes does in `test_context_parallel.py`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from counterturn.credit.core.records import Head
from counterturn.envs.core.errors import RunError
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.tree.passes import FILLER, TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.tree.token_masks import compressed

from support.grammars import with_grammars
from support.learning import assert_equals_flat, make_learner, random_group, tree_step


def compare(rank, path, reference=None, constrained=False, **options):
    learner = make_learner(path, ranks=2, context_parallel=2, reference=reference, **options)
    groups = [random_group(learner.chat, seed, seed, episodes=3) for seed in range(2)]
    groups = [with_grammars(group, learner.chat) for group in groups] if constrained else groups
    assert_equals_flat(path, learner, groups, *tree_step(learner, [] if rank else groups), reference)


def compare_all_scores(rank, path):
    """With other tokens, a head and forced experts, against the same policy in one process."""
    draw = np.random.default_rng(0)
    sequences = [TokenSequence.of([5, 6, 7] * 9, draw.integers(1, 99, length)) for length in (4, 11)]
    sequences.append(replace(sequences[0], masks=[compressed(b"\xff" * size) for size in range(13, 17)]))
    others = torch.from_numpy(draw.integers(0, 99, (19, 3)))
    heads = {"guess": Head(classes=(3,))}
    found, tokens_run = [], []
    for options in (PolicyOptions(ranks=2, context_parallel=2), PolicyOptions()):
        policy = Policy.load(path, "cpu", torch.float32, options, heads=heads)
        policy.heads.register_forward_hook(lambda _, inputs, out: out + inputs[0][:, :3])  # Its weights start at 0.
        policy.model.model.layers[0].register_forward_hook(lambda _, inputs, out: tokens_run.append(out.shape[1]))
        layout = TrainPass(sequences)
        layout.routes = (np.arange(len(layout.nodes) * 4).reshape(-1, 2, 2) // 3 % 2 * 2 + [0, 1]).astype(np.int16)
        with torch.no_grad():
            found.append(policy(TrainPass([FILLER]), 0.7) if rank and options.sharded else policy(layout, 0.7, others))
        if rank and options.sharded:
            with pytest.raises(RunError, match="Only the first rank"):
                policy(layout)
    assert tokens_run == [20, 40]
    if not rank:
        torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def each_rank(rank, paths, _):
    compare(rank, paths["one_kv_head"], paths["one_kv_head"], loss=LossOptions(kl=0.1, entropy_bonus=0.1))
    compare(rank, paths["gpt_oss"], token_budget=150, activation_checkpointing=True, temperature=0.8)
    compare(rank, paths["qwen3_moe"], lora_rank=2)
    compare(rank, paths["qwen3_5_text"])
    compare(rank, paths["one_kv_head"], constrained=True)
    compare(rank, paths["vision"])
    compare_all_scores(rank, paths["qwen3_moe"])
