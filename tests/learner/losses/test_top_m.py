import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from counterturn.credit.combine import CreditPipeline
from counterturn.envs import InputError
from counterturn.envs.core.errors import RunError
from counterturn.learner.losses.top_m import projected, pull, trust_region_loss
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.checkpoint import load_checkpoint, save_checkpoint
from counterturn.learner.training.step import Learner

from support.learning import load_chat, random_group
from support.plain_top_m import Counting, compare_top_m_and_head, dense_target


def distributions(seed, size, sharpness, distance):
    generator = torch.Generator().manual_seed(seed)
    logits, change = torch.randn(2, size, generator=generator, dtype=torch.float64)
    return (sharpness * logits + distance * change).log_softmax(0), (sharpness * logits).log_softmax(0)


def kl(chances, logprobs):
    return (torch.xlogy(chances, chances) - chances * logprobs).sum().item()


@settings(max_examples=200)
@given(st.integers(0, 999), st.integers(2, 60), st.floats(0, 8), st.floats(0, 20), st.integers(1, 16), st.data())
def test_the_target_sums_to_1_keeps_the_tail_and_stays_within_the_radius(seed, size, sharpness, distance, top, data):
    new, old = distributions(seed, size, sharpness, distance)
    members = sorted({data.draw(st.integers(0, size - 1)), *old.topk(min(top, size)).indices.tolist()})
    radius, tail = data.draw(st.sampled_from([1e-3, 0.05, 1])), [token for token in range(size) if token not in members]
    target = dense_target(new, old, members, radius)
    assert target.sum().item() == pytest.approx(1, abs=1e-12)
    assert torch.equal(target[tail], old[tail].exp())

    free = old.exp().index_put((torch.tensor(members),), old[members].exp().sum() * new[members].softmax(0))
    assert kl(target, old) <= radius + 1e-12
    assert kl(target, old) == pytest.approx(min(radius, kl(free, old)), abs=1e-8)
    if kl(free, old) <= radius:
        torch.testing.assert_close(target, free)


@pytest.mark.parametrize(("distance", "moved"), [(0.05, False), (3, True)])
def test_the_gradient_of_the_target_is_the_numerical_one(distance, moved):
    new, old = (
        torch.stack(rows)[:, :6] for rows in zip(*(distributions(s, 9, 1, distance) for s in range(3)), strict=True)
    )
    assert torch.autograd.gradcheck(
        lambda logprobs: projected(logprobs, old, 0.05), new.requires_grad_(), eps=1e-5, atol=1e-5
    )
    assert torch.autograd.gradcheck(lambda logprobs: pull(old, logprobs), new)
    assert trust_region_loss(new, old, torch.zeros_like(old).bool(), torch.ones(3), 0.05, 1)[1].tolist() == [moved] * 3


def test_a_certain_sampler_and_a_policy_that_has_left_it_give_a_finite_gradient():
    old = torch.tensor([[0.0, 0.0, -torch.inf], [0.0, 0.0, -40.0], [-30.0, 0.0, -40.0]])
    new = torch.tensor([[0.0, 0.0, -90.0], [-50.0, -50.0, 0.0], [0.0, -60.0, -60.0]], requires_grad=True)
    loss, _ = trust_region_loss(
        new, old, torch.tensor([[0, 1, 0], [0, 1, 0], [0, 0, 0]]).bool(), torch.ones(3), 0.05, 1
    )
    loss.sum().backward()
    assert loss.isfinite().all() and new.grad.isfinite().all()
    assert new.grad[1, 0] < -0.5  # It is pulled back.


@pytest.mark.parametrize("budget", [8192, 40])
def test_a_step_with_top_m_and_a_head_gives_the_dense_gradient(tiny, budget):
    outcome, kls = compare_top_m_and_head(tiny, [True] * 2, token_budget=budget)
    assert np.concatenate([credit.parts["kl"] for credit in outcome.credits.values()]) == pytest.approx(kls, abs=1e-4)
    assert 0 < outcome.sums["clipped"] < outcome.sums["tokens"]


def with_head(path, method):
    methods, options = CreditPipeline({"counting": method}), LearnerOptions(lr=0)
    policy = Policy.load(path, "cpu", torch.float32, options, heads=methods.heads)
    return Learner(policy, load_chat(path), methods, options, LossOptions())


def test_a_head_learns_at_its_own_rate_and_a_checkpoint_keeps_it(tiny, tmp_path):
    learner, resumed = with_head(tiny, Counting()), with_head(tiny, Counting())
    group = random_group(learner.chat, 3, episodes=3)
    kls = [learner.step([group], step, 9).credits[0].parts["kl"].mean() for step in (1, 2, 3)]
    assert kls[0] > kls[1] > kls[2]
    save_checkpoint(learner.optimizer, tmp_path)
    load_checkpoint(resumed.optimizer, tmp_path)
    assert torch.equal(resumed.policy.heads.weights[0], learner.policy.heads.weights[0])


def test_a_label_that_its_slot_does_not_have_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(Counting, "head_labels", lambda self, group, right=Counting.head_labels: right(self, group) + 2)
    learner = with_head(tiny, Counting())
    with pytest.raises(RunError, match="one label for each slot"):
        learner.step([random_group(learner.chat, 3, episodes=3)], 1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "top_m", "clip_low": 0.2}, "no clip"),
        ({"name": "top_m", "top": 65}, "loss.top"),
        ({"name": "top_m", "radius": 0}, "loss.radius"),
        ({"tool_weight": 0.5}, "Set both"),
        ({"name": "gspo", "tool_weight": 0.5, "answer_weight": 0.5}, "loss.ratio=turn"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        LossOptions(**options)
