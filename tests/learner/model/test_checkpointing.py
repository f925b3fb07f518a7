"""Checkpointing by need."""

import sys
from contextlib import nullcontext

import pytest
import torch

from counterturn.learner.model.blocks.checkpointing import MemoryUse, Recomputed
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flash import as_on_gpu
from support.learning import make_learner, random_group, tree_step


@pytest.mark.parametrize("flash", [False, True])
def test_the_gradient_is_the_same_bit_for_bit_whatever_is_recomputed(tiny, flash):
    learner = make_learner(tiny, token_budget=200, dtype=torch.bfloat16 if flash else torch.float32)
    groups = [random_group(learner.chat, 2, episodes=4)]
    gradients = []
    for recomputed in (Recomputed(0, 0), Recomputed(1, 0), Recomputed(2, 0), Recomputed(2, 1), Recomputed(2, 2)):
        learner.policy.use_memory(MemoryUse(200, 200, [(sys.maxsize, recomputed)]))
        with as_on_gpu() if flash else nullcontext():
            gradients.append(tree_step(learner, groups)[1])
    for gradient in gradients[1:]:
        torch.testing.assert_close(gradient, gradients[0], atol=0, rtol=0)


def test_a_larger_pass_repeats_more_and_attention_last(tiny):
    policy = make_learner(tiny, dtype=torch.bfloat16).policy
    policy.use_memory(MemoryUse(99, 99, [(10, Recomputed(0, 0)), (20, Recomputed(1, 0)), (30, Recomputed(2, 1))]))
    norms = []
    for layer in policy.model.model.layers:
        layer.input_layernorm.register_forward_pre_hook(lambda *_: norms.append(1))
    repeated = []
    for tokens in (10, 11, 30, 31):
        norms.clear()
        with as_on_gpu() as calls:
            policy(TrainPass([TokenSequence.of([1] * tokens, [2])])).logprobs.sum().backward()
        repeated.append((len(norms) - 2, calls["torch forward"] - 2))
    assert repeated == [(0, 0), (1, 0), (2, 1), (2, 2)]


def test_groups_share_a_pass_only_up_to_the_packing_limit_and_a_larger_one_stays_whole(tiny):
    learner = make_learner(tiny)
    groups = [random_group(learner.chat, seed, seed, episodes=2) for seed in range(3)]
    passes = []
    learner.policy.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    counts = []
    for limit in (8192, 1):
        passes.clear()
        learner.policy.use_memory(MemoryUse(8192, limit, []))
        tree_step(learner, groups)
        counts.append(sum(passes))
    assert counts == [1, 3]
