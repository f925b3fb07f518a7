"""What the learner computes for trained branches, teachers, hints, value heads, filters and the observation loss."""

import numpy as np
import pytest
import torch

from counterturn.credit import Probe
from counterturn.credit.combine import CreditPipeline
from counterturn.envs import InputError
from counterturn.learner.model.scratch import fit_tokenizer
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.teacher import require_teacher
from counterturn.learner.tree.prefix_tree import TokenSequence, count_nodes

from support.flat import flat_backward, flat_logprobs
from support.learning import assistant, load_chat, make_learner, random_group, tree_step, user
from support.method_steps import CASES, assert_step_equals_flat, forked_groups, methods_rank, pipeline
from support.models import CORPUS, plain_model, write_model
from support.ranks import on_two_ranks


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("teacher"), initializer_range=0.1, num_hidden_layers=1)


@pytest.mark.parametrize("budget", [8192, 150])
@pytest.mark.parametrize("case", CASES)
def test_a_step_gives_the_flat_credit_and_gradient(tiny, teacher, case, budget):
    assert_step_equals_flat(tiny, teacher, case, token_budget=budget, temperature=0.8)


@pytest.mark.slow
def test_two_ranks_share_a_batchs_statistics_and_shard_a_teacher_and_a_value_head(tiny, teacher, tmp_path):
    on_two_ranks(methods_rank, [tiny, teacher], tmp_path)


def test_a_trained_branch_adds_only_its_own_tokens_to_the_tree(tiny):
    learner = make_learner(tiny, CreditPipeline({}))
    plain, forked = (tree_step(learner, forked_groups(learner.chat, forks)[:1])[0].sums for forks in (0, 1))
    assert 0 < forked["tree_tokens"] - plain["tree_tokens"] <= 3 * 2
    assert forked["tokens"] > plain["tokens"] + 3 * 3


def test_fitting_the_value_head_lowers_its_error_and_leaves_the_policy_as_it_was(tiny):
    learner = make_learner(tiny, pipeline("gae", None), lr=1.0)
    groups = forked_groups(learner.chat, 0)
    errors = []
    for step in range(1, 11):
        learner.methods.begin(step, 100)
        credits = learner.step(groups, step, 100).credits.values()
        errors.append(np.concatenate([credit.parts["value_error"] for credit in credits]).mean())
    assert errors[-1] < 0.95 * errors[0]
    torch.testing.assert_close(learner.policy.model.state_dict(), plain_model(tiny).state_dict(), atol=0, rtol=0)


def test_a_hint_follows_the_observation_unless_the_model_has_no_positions_for_it(tiny):
    chat = load_chat(tiny)
    group = random_group(chat, 1, episodes=1)
    hints = ["", "Answer: P1", "P2 " * 3000, "P2 " * 90_000]
    plain, hinted, *long = chat.probes(group, [Probe(episode=0, turn=-1, hint=hint) for hint in hints])
    assert "\n\nAnswer: P1" in chat.tokenizer.decode(hinted.ids[: hinted.scored[0]])
    assert hinted.ids[hinted.scored].tolist() == group.episodes[0].turns[0].action
    assert [sequence.ids.tolist() for sequence in long] == [plain.ids.tolist()] * 2


def test_a_probes_prefix_is_read_and_not_scored(tiny):
    chat = load_chat(tiny)
    texts = [{"text": "No.\nAnswer: P1"}, {"prefix": "No.\n", "text": "Answer: P1"}]
    whole, after = chat.probes(random_group(chat, 1, episodes=1), [Probe(episode=0, turn=-1, **text) for text in texts])
    assert after.ids.tolist() == whole.ids.tolist()
    assert chat.tokenizer.decode(after.ids[after.scored]) == "Answer: P1"


def test_a_teacher_that_cannot_score_the_policys_tokens_is_refused(tiny, teacher, tmp_path):
    other = write_model(tmp_path, tokenizer=fit_tokenizer([text[::-1] for text in CORPUS], 300))
    with pytest.raises(InputError, match="another tokenizer"):
        require_teacher(other, tiny)
    with pytest.raises(InputError, match=r"Set rollout\.max_context"):
        require_teacher(teacher, tiny, max_context=10**6)


def observation_logprobs(model, chat, groups):
    """Finds each message of an observation in the next turn's context, from its end backward."""
    found = []
    for episode in (episode for group in groups for episode in group.episodes):
        for turn, context in zip(episode.turns[:-1], list(episode.contexts())[1:], strict=True):
            end = len(context)
            for ids in (chat.encode(message["content"]) for message in reversed(turn.observation)):
                end = max(at for at in range(end - len(ids) + 1) if context[at : at + len(ids)] == ids)
                found.append(flat_logprobs(model, TokenSequence.of(context[:end], ids)))
    return torch.cat(found)


@pytest.mark.parametrize("budget", [8192, 60])
def test_the_observation_loss_adds_the_mean_cross_entropy_of_the_observations(tiny, budget):
    learner = make_learner(tiny, loss=LossOptions(observation=0.1), token_budget=budget)
    groups = [random_group(learner.chat, seed, seed, episodes=3) for seed in (1, 2)]
    outcome, gradient = tree_step(learner, groups)

    model = plain_model(tiny)
    flat_backward(model, groups, learner.chat, learner.methods, learner.loss)
    logprobs = observation_logprobs(model, learner.chat, groups)
    (-0.1 * logprobs.mean()).backward()
    assert outcome.sums["observation_tokens"] == len(logprobs)
    plain = make_learner(tiny, token_budget=budget).step(groups, 1, 1).sums
    for name in ("distinct_tokens", "computed_tokens"):
        assert outcome.sums[name] == plain[name]
    assert outcome.sums["observation_loss"] == pytest.approx(-logprobs.sum().item())
    torch.testing.assert_close(
        gradient, {name: each.grad for name, each in model.named_parameters()}, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("name", ["gspo", "top_m"])
def test_the_observation_loss_teaches_in_a_tied_group_under_any_loss(tiny, name):
    loss = LossOptions(name=name, observation=0.1, top=1, pull=0)
    learner = make_learner(tiny, CreditPipeline({}), loss=loss, token_budget=60, minibatches=2)
    groups = [random_group(learner.chat, seed, seed, episodes=3) for seed in (1, 2)]
    for episode in (episode for group in groups for episode in group.episodes):
        episode.reward = 0.0
        for turn in episode.turns:
            turn.top_ids, turn.top_logprobs = [[5]] * len(turn.action), [[-4.0]] * len(turn.action)
    outcome = learner.step(groups, 1, 1)
    assert outcome.sums["loss"] == 0 < outcome.grad_norm


def test_observations_add_nothing_to_the_tree_and_hold_no_untrained_action(tiny):
    chat = load_chat(tiny)
    (episode,) = (group := random_group(chat, 1, episodes=1)).episodes
    episode.turns = [type(episode.turns[0])(message=assistant(f"P{n}"), observation=[user("No.")]) for n in (1, 2, 3)]
    chat.tokenize(episode)
    episode.turns[1].trained = False
    batch = GroupBatch(group, chat, CreditPipeline({}), LossOptions(observation=0.1))
    assert count_nodes(batch.trained) == count_nodes(batch.sequences)
    assert [chat.tokenizer.decode(each.ids[each.scored]) for each in batch.observed] == ["No.No."]
