"""The fused layers, traced by torch's compiler. The graphs run as they are, or with a fault that a test puts in."""

import pytest
import torch

from counterturn.envs.core.errors import RunError
from counterturn.learner.model.blocks.checkpointing import MemoryUse, Recomputed
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.tree.passes import FILLER, TrainPass

from support.fusion import compiling, fused_or_plain_on_both
from support.learning import assert_equals_flat, make_learner, random_group, tree_step
from support.models import write_family
from support.ranks import on_two_ranks


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_start_up_compiles_all_that_trees_of_any_size_need(tiny, tmp_path, family):
    """The first has an adapter and a reference pass without it. The second has experts and a recurrent layer."""
    adapted = family == "llama"
    path = tiny if adapted else write_family(tmp_path, family)
    options = {"lora_rank": 4, "reference": path, "loss": LossOptions(kl=0.1)} if adapted else {}
    with compiling() as graphs:
        learner = make_learner(path, compile=True, token_budget=200, **options)
        learner.policy.use_memory(MemoryUse(200, 200, [(100, Recomputed(0, 0)), (150, Recomputed(2, 1))]))
        compiled, graphs.ran, sizes = len(graphs), set(), set()
        for seed, episodes in enumerate([1, 2, 6]):
            groups = [random_group(learner.chat, seed, episodes=episodes)]
            outcome, gradient = tree_step(learner, groups)
            assert_equals_flat(path, learner, groups, outcome, gradient, options.get("reference"))
            sizes.add(outcome.sums["tree_tokens"])
        learner.policy(TrainPass([FILLER])).logprobs.sum().backward()
    assert len(sizes) == 3
    assert min(sizes) < 200 < max(sizes)
    assert len(graphs) == compiled
    assert graphs.ran == set(graphs)  # None has been displaced by another that fits its layers too.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda out: out * 1.01, "the output without gradient is"),
        (lambda out: out + 0.01 * (out - out.detach()), "the gradient of .* is"),
    ],
)
def test_start_up_notices_a_wrong_graph(tiny, fault, words):
    with compiling(fault), pytest.raises(RunError, match=f"{words} .* from the plain one"):
        Policy.load(tiny, "cpu", torch.float32, PolicyOptions(compile=True))


@pytest.mark.slow
def test_two_ranks_train_fused_and_both_plain_if_one_cannot_compile(tiny, tmp_path):
    on_two_ranks(fused_or_plain_on_both, [tiny], tmp_path)


def test_a_cpu_compiles_nothing_by_default(tiny):
    with compiling() as graphs:
        learner = make_learner(tiny)
        tree_step(learner, [random_group(learner.chat, 0, episodes=2)])
    assert not graphs
    assert PolicyOptions().compiles("cuda", tree=True)
