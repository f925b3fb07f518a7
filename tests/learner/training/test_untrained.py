"""A turn that is not trained gives no gradient, is in no denominator, and is computed only as a context."""

from dataclasses import replace

import pytest
import torch

from counterturn.credit import Probe
from counterturn.envs import Episode, Group, Turn
from counterturn.learner.chat.renderer import set_context
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.sft import sft_backward

from support.asides import deleted, marked
from support.experts import SETTINGS, as_sampled, grpo, mismatch_kl, planted_model
from support.flat import flat_backward, flat_logprobs, turn_logprobs
from support.learning import assistant, infopo, load_chat, make_learner, random_group, tree_step, user
from support.models import plain_model, write_family, write_model
from support.plain_losses import learner_step, plain_step, windowed_groups
from support.vision import write_seeing_model


def marked_groups(path, name):
    groups = [marked(group, group.id) for group in windowed_groups(path, name)]
    kinds = {tuple(turn.trained for turn in episode.turns) for group in groups for episode in group.episodes}
    assert {(kind[0], kind[-1]) for kind in kinds if any(kind)} >= {(False, True), (True, False)}
    return groups


@pytest.mark.parametrize("name", ["gspo-mask", "gspo-constant", "ica-gspo", "ppo-kinds"])
def test_each_denominator_is_as_if_the_turns_were_deleted(tiny, name):
    groups = marked_groups(tiny, name)
    groups[0] = replace(groups[0], episodes=[*groups[0].episodes, *marked(groups[3], 0, share=1).episodes])
    figures, expected = plain_step(tiny, list(map(deleted, groups)), name)
    sums, found = learner_step(tiny, groups, name, token_budget=40 if name == "gspo-mask" else 8192)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert {key: sums[key] for key in figures} == pytest.approx(figures, abs=1e-3)


def test_kl_and_the_entropy_bonus_leave_them_out(tiny, tmp_path):
    reference, loss = write_model(tmp_path, initializer_range=0.1), LossOptions(entropy_bonus=0.3, kl=0.2)
    learner, model = make_learner(tiny, grpo(), loss=loss, reference=reference), plain_model(tiny)
    group = marked(random_group(learner.chat, 5, episodes=4), 1)
    flat_backward(model, [deleted(group)], learner.chat, grpo(), loss, reference=plain_model(reference))
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(tree_step(learner, [group])[1], expected, atol=1e-5, rtol=0)


def test_a_batch_with_no_trained_turn_makes_no_update(tiny):
    learner = make_learner(tiny, lr=1.0, loss=LossOptions(entropy_bonus=0.3))
    groups = [marked(random_group(learner.chat, 5, episodes=4), 0, share=1)]
    result = learner.step(groups, 1, 1)
    assert (result.credits, result.sums["tree_tokens"], learner.zero_advantage_groups(groups)) == ({}, 0, [])
    torch.testing.assert_close(learner.policy.model.state_dict(), plain_model(tiny).state_dict(), atol=0, rtol=0)


def agent_episode(chat, *calls):
    """Each call is its messages, its reply and whether it is trained. Each context is rendered afresh."""
    episode, tokens = Episode(prompt=calls[0][0]), []
    for (_, reply, trained), (after, *_) in zip(calls, [*calls[1:], ([],)], strict=True):
        context = chat.next_context(episode, tokens)
        turn = Turn(message=assistant(reply), action=[*chat.encode(reply), chat.stops[0]], trained=trained)
        new = len(after) if after == episode.shown().messages else len(after) - 1
        turn.history, turn.observation = after[:new], after[new:]
        set_context(turn, context, tokens)
        episode.turns.append(turn)
        tokens = context + turn.action
    return episode


FIRST = ([user("Is the pet cat?")], "hello", True)
SECOND = ([*FIRST[0], assistant("hello"), user("Yes.")], "Answer: P1", True)
ASIDE = ([user("hello world " * 20)], "No. No. No.", False)
LOST = (SECOND[0], "Answer: P2", False)


@pytest.mark.parametrize(
    "calls",
    [(ASIDE, FIRST, SECOND), (FIRST, ASIDE, SECOND, ASIDE), (FIRST, LOST, LOST, SECOND), (FIRST, ASIDE, LOST, SECOND)],
)
def test_a_side_call_or_a_lost_reply_changes_neither_the_sequences_nor_infopos_probes(tiny, calls):
    def tokens(*calls):
        batch = GroupBatch(Group(episodes=[agent_episode(chat, *calls)]), chat, infopo())
        assert len(batch.probes) == 1
        return [(text.ids.tolist(), text.scored.tolist()) for text in batch.sequences + batch.probes]

    chat = load_chat(tiny)
    assert tokens(*calls) == tokens(FIRST, SECOND)


def test_a_probe_that_changes_nothing_sees_the_untrained_turns_as_the_sampler_did(tiny):
    chat = load_chat(tiny)
    episode, tokens = Episode(prompt=FIRST[0]), []
    for number, reply in enumerate(["hello", "world", "Yes.", "No.", "cat"]):
        context = chat.next_context(episode, tokens)
        action = [*chat.encode(reply), chat.stops[0]]
        episode.turns.append(Turn(message=assistant(reply), action=action, observation=[user(f"P{number}")]))
        set_context(episode.turns[-1], context, tokens)
        episode.turns[-1].trained = number in (1, 4)
        tokens = context + action
    batch = GroupBatch(Group(episodes=[episode]), chat, grpo())
    (probe,) = chat.probes(batch.group, [Probe(episode=0, turn=0)])
    assert probe.ids.tolist() == tokens == batch.sequences[0].ids.tolist()


def test_images_keep_their_places(tmp_path):
    path = write_seeing_model(tmp_path, "qwen3_vl")
    chat, model = load_chat(path), plain_model(path)
    group = marked(random_group(chat, 3, episodes=3), 1)
    assert any(turn.images for episode in group.episodes for turn in episode.turns if not turn.trained)
    with torch.no_grad():
        found = [flat_logprobs(model, text) for text in GroupBatch(group, chat, infopo()).sequences]
        expected = [
            logprobs
            for episode in group.episodes
            for turn, logprobs in zip(episode.turns, turn_logprobs(model, episode, chat=chat), strict=True)
            if turn.trained
        ]
    torch.testing.assert_close(torch.cat(found), torch.cat(expected), atol=1e-5, rtol=0)


def test_the_experts_of_an_untrained_turn_are_replayed_where_it_is_a_context(tmp_path):
    path = write_family(tmp_path, "qwen3_moe", **SETTINGS["qwen3_moe"])
    learner = make_learner(path, grpo())
    group = as_sampled(random_group(learner.chat, 5, episodes=3), planted_model(path))
    assert max(len(episode.turns) for episode in group.episodes) > 1
    for episode in group.episodes:
        for turn in episode.turns[-2::-2]:
            turn.trained = False
    assert mismatch_kl(tree_step(learner, [group])[0]) < 1e-9


def test_sft_leaves_them_out(tiny):
    learner = make_learner(tiny)
    group = marked(random_group(learner.chat, 5, episodes=4), 1)
    kept = [values for episode in deleted(group).episodes for values in turn_logprobs(plain_model(tiny), episode)]
    assert sft_backward(learner.policy, learner.chat, group.episodes, 8192) == pytest.approx(
        -torch.cat(kept).mean().item()
    )
