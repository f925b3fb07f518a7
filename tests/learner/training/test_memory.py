"""Sizes of tensors, which unlike the process's memory are the same on every machine."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from counterturn.learner.model.lm_head import score_tokens
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.tree import kernels, passes
from counterturn.learner.tree.passes import TrainPass

from support.workloads import Workload, with_infopo


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.elements = max(self.elements, result.numel())
        return result


def test_the_logits_of_a_large_vocabulary_never_exist_whole():
    hidden, weight = torch.randn(2048, 4, requires_grad=True), torch.randn(16_384, 4, requires_grad=True)
    with Largest() as largest:
        score_tokens(hidden, weight, torch.arange(2048) * 7, 1.0).logprobs.sum().backward()
    assert largest.elements <= 1024 * 2048  # Half of the positions, and an eighth of the vocabulary.
    assert weight.grad.any()


@functools.cache
def batch_of(turns):
    chat, group = Workload(episodes=2, prompt=4, turns=turns, thinking=4, action=4, observation=4).build(300)
    return GroupBatch(group, chat, with_infopo())


def held(policy, turns):
    """For each token: the bytes that the backward pass keeps, and the elements of the largest tensor."""
    batch, saved = batch_of(turns), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() * tensor.is_floating_point()
        return tensor

    train_pass = TrainPass(batch.sequences, batch.probes)
    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        scores = policy(train_pass)
        with torch.no_grad():
            policy(train_pass.take_probes())
        scores.logprobs.sum().backward()
    return sum(saved.values()) / len(train_pass.tokens), largest.elements / len(train_pass.tokens)


@pytest.mark.parametrize("as_on", ["cpu", "gpu"])
def test_memory_is_linear_in_the_turns(tiny, monkeypatch, as_on):
    monkeypatch.setattr(passes, "uses_blocks", lambda _: as_on == "cpu")
    monkeypatch.setattr(kernels, "QUERIES_PER_MASK", 16)
    policy = Policy.load(tiny, "cpu", torch.float32, PolicyOptions())
    for few, many in zip(held(policy, 10), held(policy, 100), strict=True):
        assert many < 1.2 * few


def test_activation_checkpointing_keeps_little(tiny):
    plain, checkpointed = (
        held(Policy.load(tiny, "cpu", torch.float32, PolicyOptions(activation_checkpointing=checkpointing)), 10)[0]
        for checkpointing in (False, True)
    )
    assert checkpointed < plain / 2
