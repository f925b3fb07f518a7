import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.trained import is_scored
from counterturn.envs import Episode, Group
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training import ahead
from counterturn.learner.training.checkpoint import load_checkpoint, save_checkpoint
from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.training.minibatches import REPLACEMENTS
from counterturn.learner.training.sequences import action_sequences

from support.flat import flat_backward
from support.learning import assert_equals_flat, infopo, load_chat, make_learner, random_group, tree_step
from support.models import ARCHITECTURES, plain_model, write_model
from support.plain_losses import BUDGETS, LOSSES, learner_step, losses_rank, plain_step, windowed_groups, with_ids
from support.ranks import on_two_ranks, text_rank


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [write_model(tmp_path_factory.mktemp(name), **config) for name, config in ARCHITECTURES.items()]


@pytest.mark.parametrize("model", range(len(ARCHITECTURES)), ids=ARCHITECTURES)
@settings(max_examples=8)
@given(st.lists(st.integers(0, 999), min_size=1, max_size=3), st.sampled_from([100, 400, 8192]), st.booleans())
def test_a_step_gives_the_flat_gains_and_gradient(paths, model, seeds, budget, checkpointing):
    """The small budgets split groups."""
    learner = make_learner(paths[model], token_budget=budget, activation_checkpointing=checkpointing)
    groups = [random_group(learner.chat, seed, identity) for identity, seed in enumerate(seeds)]
    assert_equals_flat(paths[model], learner, groups, *tree_step(learner, groups))


def test_temperature_entropy_bonus_and_kl_give_the_flat_gradient(tiny, tmp_path):
    reference = write_model(tmp_path, initializer_range=0.1)
    learner = make_learner(tiny, loss=LossOptions(entropy_bonus=0.3, kl=0.2), temperature=0.8, reference=reference)
    groups = [random_group(learner.chat, seed, seed, episodes=4) for seed in (1, 5)]
    assert_equals_flat(tiny, learner, groups, *tree_step(learner, groups), reference)


@pytest.mark.slow
def test_two_ranks_equal_one_flat_process_and_their_checkpoint_loads_in_one(paths, tmp_path):
    """The ranks get uneven shares of the groups, and sometimes none: see `support.ranks`."""
    on_two_ranks(text_rank, paths, tmp_path)
    learner = make_learner(paths[0], lr=1e-2)
    load_checkpoint(learner.optimizer, tmp_path / "checkpoint")
    exported = plain_model(tmp_path / "model").state_dict()
    torch.testing.assert_close(learner.policy.model.state_dict(), exported, atol=0, rtol=0)
    assert not torch.equal(exported["model.norm.weight"], plain_model(paths[0]).model.norm.weight)


def test_one_or_four_micro_batches_give_the_same_gradient(tiny):
    groups = [random_group(load_chat(tiny), 3, identity, episodes=3) for identity in range(4)]
    for identity, group in enumerate(groups):
        group.episodes[0].reward = identity
    whole, one = tree_step(make_learner(tiny), groups)
    apart, four = tree_step(make_learner(tiny, token_budget=whole.sums["tree_tokens"] * 3 // 2), groups)
    assert apart.sums["tree_tokens"] == 4 * whole.sums["tree_tokens"]
    torch.testing.assert_close(one, four, atol=1e-6, rtol=0)


@pytest.mark.parametrize("probing", [False, True])
def test_a_group_over_the_budget_is_computed_once_and_scored_first_only_for_probes(tiny, probing):
    learner = make_learner(tiny, infopo() if probing else CreditPipeline({}), token_budget=40)
    sums = learner.step([random_group(learner.chat, 5, episodes=4)], 1, 1).sums
    assert sums["tree_tokens"] == sums["distinct_tokens"] - sums["probe_tokens"] > 5 * 40
    assert (sums["probe_tokens"] > 0) == probing
    assert sums["computed_tokens"] == sums["tree_tokens"] + probing * sums["distinct_tokens"]


def test_the_benchmarks_flat_baseline_computes_each_sequence_once(tiny):
    model, chat, calls = plain_model(tiny), load_chat(tiny), []
    model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    group = random_group(chat, 5, episodes=4)
    flat_backward(model, [group], chat, CreditPipeline({}), LossOptions())
    assert calls == [True] * len(list(action_sequences(filter(is_scored, group.episodes))))


def test_a_tiny_update_in_bfloat16_moves_the_float32_weights(tiny):
    learner = make_learner(tiny, dtype=torch.bfloat16, lr=1e-6)
    weight = learner.policy.model.model.layers[0].mlp.up_proj.weight
    before = weight.detach().clone()
    learner.step([random_group(learner.chat, 1, episodes=4)], 1, 1)
    assert (weight != before).float().mean() > 0.95
    assert (weight.bfloat16() != before.bfloat16()).float().mean() < 0.05


def test_only_action_tokens_are_scored(tiny):
    learner = make_learner(tiny)
    group = random_group(learner.chat, 5, episodes=4)
    actions = [token for episode in group.episodes for turn in episode.turns for token in turn.action]
    assert [token for text in action_sequences(group.episodes) for token in text.ids[text.scored]] == actions
    assert tree_step(learner, [group])[0].sums["tokens"] == len(actions)


def test_a_tied_group_leaves_the_weights_as_they_were(tiny):
    learner = make_learner(tiny, CreditPipeline({}), lr=1.0)
    group = random_group(learner.chat, 2, episodes=7)
    for episode in group.episodes:
        episode.reward = torch.tensor(0.35).item()
    assert learner.step([group], 1, 1).grad_norm == 0
    torch.testing.assert_close(learner.policy.model.state_dict(), plain_model(tiny).state_dict(), atol=0, rtol=0)


def test_gains_that_differ_by_rounding_give_no_credit(tiny):
    learner = make_learner(tiny)
    group = random_group(learner.chat, 1, episodes=4)  # Each observation that has a gain is the placeholder.
    (credit,) = flat_backward(plain_model(tiny), [group], learner.chat, infopo(), LossOptions(), 0.8).values()
    assert np.nanmax(np.abs(credit.parts["gain"])) < 1e-5
    assert not credit.parts["info"].any()


def test_later_minibatches_are_clipped_against_the_weights_that_the_step_began_with(tiny):
    groups = [random_group(load_chat(tiny), seed, seed, episodes=4) for seed in range(2)]
    one, two = (make_learner(tiny, lr=0.05, minibatches=count).step(groups, 1, 1) for count in (1, 2))
    assert one.sums["clipped"] == 0 < two.sums["clipped"]
    for identity, credit in one.credits.items():
        assert two.credits[identity].advantage == pytest.approx(credit.advantage, abs=1e-4)


@pytest.mark.parametrize(("name", "minibatches"), [*((name, 2) for name in LOSSES), ("gspo-mask", 1)])
@pytest.mark.slow
def test_each_loss_gives_its_plain_gradient_however_the_batch_is_packed(tiny, name, minibatches):
    groups = windowed_groups(tiny, name)
    figures, expected = plain_step(tiny, groups, name, minibatches)
    assert all(gradient["model.norm.weight"].abs().max() > 1e-3 for gradient in expected)
    assert (0 < figures["masked"] < figures["tokens"]) == (LOSSES[name].importance == "mask")
    for budget in BUDGETS:
        sums, found = learner_step(tiny, groups, name, minibatches, token_budget=budget)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        assert {key: sums[key] for key in figures} == pytest.approx(figures, abs=1e-3)
        assert (sums["clipped"] > 0) == (minibatches > 1)


@pytest.mark.slow
def test_each_denominator_and_ratio_holds_over_two_ranks(tiny, tmp_path):
    on_two_ranks(losses_rank, [tiny], tmp_path)


def test_groups_whose_ids_are_all_even_fill_both_minibatches(tiny):
    groups = windowed_groups(tiny, "ppo-constant")
    _, found = learner_step(tiny, with_ids(groups, [0, 2, 6, 40]), "ppo-constant")
    torch.testing.assert_close(found, plain_step(tiny, groups, "ppo-constant")[1], atol=1e-5, rtol=0)


def test_dropped_and_failed_groups_keep_their_places_in_the_minibatches(tiny):
    """Group 2 is dropped and replaced, groups 3 and 6 are dropped for good, and group 5 fails."""
    groups = windowed_groups(tiny, "ppo-constant")
    trained = with_ids(groups, [2 + 2 * REPLACEMENTS, 1, 4, 7])
    untrained = [*with_ids(groups[:3], [2, 3, 6]), Group(episodes=[Episode(prompt=[], end="failed")], id=5)]
    _, found = learner_step(tiny, trained + untrained, "ppo-constant", dropped={2, 3, 6})
    torch.testing.assert_close(found, plain_step(tiny, groups, "ppo-constant")[1], atol=1e-5, rtol=0)


def test_gspo_clips_nothing_before_the_first_update_even_in_bfloat16(tiny):
    loss = LossOptions(name="gspo", clip_low=0, clip_high=0)
    learner = make_learner(tiny, loss=loss, dtype=torch.bfloat16, token_budget=100)
    outcome = learner.step([random_group(learner.chat, seed, seed, episodes=4) for seed in range(2)], 1, 1)
    assert outcome.sums["clipped"] == 0 < outcome.grad_norm


@pytest.mark.parametrize(
    ("name", "budget", "again"),
    [("gspo", 40, True), ("gspo", 8192, False), ("gspo-turn", 40, False), ("ppo-constant", 40, False)],
)
def test_only_a_sequence_that_may_span_micro_batches_is_scored_again(tiny, monkeypatch, name, budget, again):
    counts = []

    def counted(policy, texts, *rest):
        counts.append(len(texts))
        return score_sequences(policy, texts, *rest)

    monkeypatch.setattr(ahead, "score_sequences", counted)
    groups = windowed_groups(tiny, name)
    learner_step(tiny, groups, name, token_budget=budget)
    later = [
        len(list(action_sequences([episode])))
        for group in groups[1::2]
        for episode in filter(is_scored, group.episodes)
    ]
    assert min(later) == 1 < max(later)
    assert sum(counts[1:]) == again * sum(count for count in later if count > 1)


def test_stale_tokens_are_kept_out_of_the_mismatch(tiny):
    learner = make_learner(tiny)
    group = random_group(learner.chat, 1, episodes=2)
    for turn in group.episodes[0].turns:
        turn.first_version = 4
    sums = learner.step([group], 5, 5).sums
    assert sums["fresh_tokens"] == sum(len(turn.action) for turn in group.episodes[0].turns) < sums["tokens"]


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny):
    learner = make_learner(tiny)
    group = random_group(learner.chat, 1, episodes=3)
    group.episodes[0].turns[0].logprobs[0] = float("nan")
    assert learner.step([group], 1, 2).skipped_updates == 1
    torch.testing.assert_close(learner.policy.model.state_dict(), plain_model(tiny).state_dict(), atol=0, rtol=0)
    after = learner.step([random_group(learner.chat, 1, episodes=3)], 2, 2)
    assert after.skipped_updates == 0 and 0 < after.grad_norm < float("inf")


def test_a_checkpoint_goes_on_bit_for_bit(tiny, tmp_path):
    first, second = (make_learner(tiny, lr=1e-2) for _ in range(2))
    groups = [random_group(first.chat, 1, episodes=4)]
    first.step(groups, 1, 2)
    save_checkpoint(first.optimizer, tmp_path)
    load_checkpoint(second.optimizer, tmp_path)
    for learner in (first, second):
        learner.step(groups, 2, 2)
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), atol=0, rtol=0)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".safetensors", ".json"}
