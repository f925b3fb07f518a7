import math

import pytest
import torch

from counterturn.learner import head
from counterturn.learner.head import score_tokens
from counterturn.learner.losses import PPO, Tokens, token_kl
from counterturn.learner.optimizer import OptimizerOptions


@pytest.mark.parametrize(
    ("ratio", "advantage", "weight", "loss", "slope"),
    [
        (1.0, 2, 1, -2, -2),
        (1.5, 1, 1, -1.28, 0),
        (0.5, 1, 1, -0.5, -0.5),
        (0.5, -1, 1, 0.8, 0),
        (2.0, -1, 1, 2, 2),
        (5.0, -1, 1, 3, 0),
        (1.0, 1, 0.5, -0.5, -0.5),
        (1.0, 1, 9, -2, -2),
    ],
)
def test_ppo_clips_on_both_sides_and_truncates_the_importance_weight(ratio, advantage, weight, loss, slope):
    logprobs, old = torch.tensor([math.log(ratio) - 3], requires_grad=True), torch.tensor([-3.0])
    sampler, advantages = old - math.log(weight), torch.tensor([float(advantage)])
    found, _ = PPO(clip_high=0.28)(
        Tokens(logprobs=logprobs, entropy=old, old=old, sampler=sampler, advantage=advantages)
    )
    found.backward()
    assert (found.item(), logprobs.grad.item()) == pytest.approx((loss, slope), abs=1e-5)


def test_mismatch_kl_example():
    learner, sampler = torch.zeros(2).log_softmax(0), torch.tensor([0, -1.5]).log_softmax(0)
    assert float(sampler.exp() @ token_kl(learner, sampler)) == pytest.approx(0.2181, abs=1e-4)


def test_the_head_in_chunks_equals_the_whole(monkeypatch):
    monkeypatch.setattr(head, "TILES", {"cpu": (3, 4)})
    torch.manual_seed(0)
    inputs, targets = [torch.randn(size, 5, requires_grad=True) for size in (10, 7)], torch.randint(7, (10,))
    scores = score_tokens(*inputs, targets, 0.6)
    whole = torch.distributions.Categorical(logits=inputs[0] @ inputs[1].T / 0.6)
    pairs = [(scores.logprobs, scores.entropy), (whole.log_prob(targets), whole.entropy())]
    torch.testing.assert_close(*pairs)
    torch.testing.assert_close(*(torch.autograd.grad(logprobs @ entropy, inputs) for logprobs, entropy in pairs))


def test_learning_rate_schedules():
    assert [OptimizerOptions(lr=3, warmup=2).rate(step, 4) for step in (1, 2, 3, 4)] == pytest.approx([1, 2, 3, 3])
    assert [OptimizerOptions(lr=4, schedule="linear").rate(step, 4) for step in (1, 4)] == [4, 1]
    assert OptimizerOptions(lr=4, schedule="cosine").rate(3, 4) == pytest.approx(2)
