import numpy as np
import pytest
import torch

from counterturn.cluster.evaluation.gradient_sample import GradientSample
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_logprobs
from support.learning import make_learner
from support.models import plain_model

PROMPT = list(range(5, 45))
TEXTS = [TokenSequence.of(PROMPT + [50 + n] * 9 * n, [70 + n, 71, 9]) for n in range(4)]
ADVANTAGES = list(torch.tensor([[1, 1, 1], [0, 0, 0], [-2, 0.5, 0], [0.3, 0.3, 0.3]]))


@pytest.fixture(scope="module")
def plain(tiny):
    model = plain_model(tiny)
    sum(
        (flat_logprobs(model, text) * weights).sum() for text, weights in zip(TEXTS, ADVANTAGES, strict=True)
    ).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).numpy()


@pytest.mark.parametrize("budget", [1000, 16], ids=["one pass", "a walk"])
def test_it_is_the_gradient_of_plain_transformers_and_leaves_none_behind(tiny, plain, budget):
    policy = make_learner(tiny).policy
    sample = GradientSample(policy, budget, 1.0, size=10**9)
    np.testing.assert_allclose(sample.of(TEXTS, ADVANTAGES), plain, atol=1e-4)
    assert not sample.of(TEXTS, [0 * each for each in ADVANTAGES]).any()
    assert all(weight.grad is None for weight in policy.parameters())


def test_a_sample_of_the_weights_keeps_the_gradients_length(tiny, plain):
    found = GradientSample(make_learner(tiny).policy, 1000, 1.0, size=len(plain) // 2).of(TEXTS, ADVANTAGES)
    assert len(found) == pytest.approx(len(plain) / 2, rel=0.01)
    assert 2 * np.square(found).sum() == pytest.approx(np.square(plain).sum(), rel=0.2)
