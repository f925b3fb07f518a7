"""Checkpointing by need."""

import sys
import weakref
from contextlib import nullcontext

import pytest
import torch

from counterturn.learner.model.blocks.checkpointing import MemoryUse, Recomputed
from counterturn.learner.training.routes import visiting_pass
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.tree.walk import walk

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


def test_a_pass_whose_probes_are_larger_is_checkpointed_as_one_of_their_size(tiny):
    policy = make_learner(tiny).policy
    policy.use_memory(MemoryUse(99, 99, [(10, Recomputed(0, 0))]))
    runs = []
    policy.model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: runs.append(1))
    train_pass = TrainPass([TokenSequence.of([1] * 10, [2])], [TokenSequence.of([3] * 11, [2])])
    policy(train_pass).logprobs.sum().backward()
    assert len(runs) == 2


def test_a_deep_walk_holds_no_more_bfloat16_copies_of_the_weights_than_the_estimate_counts(tiny):
    """Each of 12 turns has a long branch, as it has when a model's thinking is dropped from its history."""
    policy, budget = make_learner(tiny, dtype=torch.bfloat16).policy, 16
    texts = [TokenSequence.of([1] * 2 * turn, [2] * 14) for turn in range(1, 13)]
    weight = policy.model.model.layers[0].mlp.up_proj.weight.detach().bfloat16().T
    copies, held, path, losses = weakref.WeakSet(), [], [], []

    def note(tensor):
        if tensor.dtype == weight.dtype and tensor.equal(weight):
            copies.add(tensor.untyped_storage())
        return tensor.detach()

    visits = walk(texts, budget, training=True)
    for visit in visits:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            losses.append(policy(visiting_pass(texts, visit, path)).logprobs.sum())
        held.append(len(copies))
        while len(losses) > visit.still_open:
            losses.pop().backward()
    assert max(visit.depth for visit in visits) >= 10
    assert 2 <= max(held) <= visits[0].alive // budget + 2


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
