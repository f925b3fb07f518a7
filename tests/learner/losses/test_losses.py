import math
import tomllib
from pathlib import Path

import pytest
import torch

from counterturn.cluster.config.parse import load_recipe, parse_recipe, recipe_table
from counterturn.envs import InputError
from counterturn.learner.losses.aggregation import SequenceRatios, summed_loss
from counterturn.learner.losses.policy import Tokens, importance_mask, policy_loss, token_kl
from counterturn.learner.model import lm_head
from counterturn.learner.model.lm_head import score_tokens
from counterturn.learner.options.learner import OptimizerOptions
from counterturn.learner.options.loss import LossOptions


@pytest.mark.parametrize(
    ("ratio", "advantage", "weight", "loss", "slope"),
    [
        (1.0, 2, 1, -2, -2),
        (1.25, 1, 1, -1.25, -1.25),
        (1.5, 1, 1, -1.28, 0),
        (0.75, -1, 1, 0.8, 0),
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
    found, _ = policy_loss(
        LossOptions(clip_high=0.28),
        Tokens(logprobs=logprobs, entropy=old, old=old, sampler=sampler, advantage=advantages),
    )
    found.backward()
    assert (found.item(), logprobs.grad.item()) == pytest.approx((loss, slope), abs=1e-5)


@pytest.mark.parametrize(
    ("clips", "advantage", "loss", "slope"),
    [({}, -1, 1.1052, 1.1052 / 3), ({}, 1, -1.0004, 0), ({"clip_high": 0.2}, 1, -1.1052, -1.1052 / 3)],
)
def test_gspo_example(clips, advantage, loss, slope):
    gspo, old = LossOptions(name="gspo", **clips), torch.full((3,), -3.0)
    logprobs = (old + torch.tensor([0.1, -0.05, 0.25])).requires_grad_()
    sequences = SequenceRatios([3], [3])
    sequences.add(0, logprobs.detach() - old)
    log_ratio, length = sequences.of(0)
    tokens = Tokens(
        logprobs=logprobs,
        entropy=old,
        old=old,
        sampler=old,
        advantage=torch.full((3,), advantage),
        sequence_log_ratio=log_ratio,
        sequence_length=length,
    )
    found = summed_loss(gspo, policy_loss(gspo, tokens)[0], tokens)
    found.backward()
    assert [found.item(), *logprobs.grad.tolist()] == pytest.approx([loss, slope, slope, slope], abs=5e-5)


def test_the_default_loss_is_the_released_formula_bit_for_bit():
    torch.manual_seed(0)
    logprobs, old, sampler, advantage = torch.randn(4, 500)
    tokens = Tokens(logprobs=logprobs.requires_grad_(), entropy=old, old=old, sampler=sampler, advantage=advantage)
    ratio = (logprobs - old).exp()
    held = torch.where(advantage >= 0, ratio.clamp(max=1.2), ratio.clamp(0.8, 3))
    expected = (-(old - sampler).exp().clamp(max=2) * held * advantage).sum()
    found = summed_loss(LossOptions(), policy_loss(LossOptions(), tokens)[0], tokens)
    assert found == expected
    assert torch.equal(*(torch.autograd.grad(total, logprobs)[0] for total in (found, expected)))


def test_a_masked_token_gets_no_gradient_from_any_term():
    loss, old = LossOptions(importance="mask", entropy_bonus=0.1, kl=0.5), torch.full((6,), -3.0)
    logprobs, entropy = old.clone().requires_grad_(), torch.ones(6, requires_grad=True)
    sampler = old - torch.tensor([0.49, 0.51, 1, 1.99, 2.01, math.inf]).log()
    tokens = Tokens(
        logprobs=logprobs,
        entropy=entropy,
        old=old,
        sampler=sampler,
        advantage=torch.ones(6),
        reference=old + math.log(3),
    )
    policy_loss(loss, tokens)[0].sum().backward()
    assert importance_mask(loss, tokens).tolist() == [True, False, False, False, True, True]
    assert logprobs.grad.tolist() == pytest.approx([0, -1.51, -2, -2.99, 0, 0], abs=1e-5)  # The KL's slope is −1.
    assert entropy.grad.tolist() == pytest.approx([0, -0.1, -0.1, -0.1, 0, 0])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([], (0.2, 0.2, None)),
        (["loss.clip_high=0.28"], (0.2, 0.28, None)),
        (["loss.name=gspo"], (3e-4, 4e-4, "episode")),
        (["loss.name=gspo", "loss.clip_low=0", "loss.ratio=turn"], (0, 4e-4, "turn")),
    ],
)
def test_each_loss_has_its_own_defaults_and_a_run_stores_them(keys, expected):
    recipe = load_recipe("demo", keys)
    table = recipe_table(recipe)
    assert tuple(table["loss"].get(key) for key in ("clip_low", "clip_high", "ratio")) == expected
    assert parse_recipe(table) == recipe


def test_the_loss_that_a_release_stored_is_still_the_default():
    stored = tomllib.loads((Path(__file__).parents[2] / "stored" / "run-1" / "recipe.toml").read_text())
    assert parse_recipe({"loss": stored["loss"]}).loss == LossOptions(entropy_bonus=0.1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["loss.ratio=turn"], "needs loss.name=gspo"),
        (["loss.name=gspo", "loss.ratio=token"], "'episode' or 'turn'"),
        (["loss.normalizer=0"], "above 0"),
        (["loss.importance=mask", "loss.importance_cap=1"], "above 1"),
        (["loss.name=gspo", "loss.clip_low=2"], "between 0 and 1"),
    ],
)
def test_a_loss_that_makes_no_sense_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_recipe("demo", keys)


def test_mismatch_kl_example():
    learner, sampler = torch.zeros(2).log_softmax(0), torch.tensor([0, -1.5]).log_softmax(0)
    assert float(sampler.exp() @ token_kl(learner, sampler)) == pytest.approx(0.2181, abs=1e-4)


def test_the_head_in_chunks_equals_the_whole(monkeypatch):
    monkeypatch.setattr(lm_head, "TILES", {"cpu": (3, 4)})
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
