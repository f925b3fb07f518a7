"""Replay of the sampler's routing, and the experts' load."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from counterturn.actors.inference.engine import SELF_CHECK
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.envs import Group
from counterturn.envs.core.errors import RunError
from counterturn.learner.model.routing import routing_metrics
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.group_batch import GroupBatch, attach_routes
from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.training.routes import RoutedSequence, replaying_pass, with_routes
from counterturn.learner.tree.prefix_tree import TokenSequence

from support import commands
from support.experts import (
    GATES,
    SETTINGS,
    as_sampled,
    assert_gradient_is_the_samplers,
    grpo,
    mismatch_kl,
    planted_model,
    planted_routes,
    replaying_rank,
)
from support.flat import flat_logprobs
from support.learning import infopo, make_learner, random_group, tree_step
from support.models import plain_model, write_family
from support.ranks import on_two_ranks

TEXT = TokenSequence.of([5, 6, 7], [70, 71, 72, 9])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen"), "qwen3_moe", **SETTINGS["qwen3_moe"])


@pytest.mark.parametrize("family", GATES)
def test_replay_removes_a_planted_disagreement_and_gives_the_samplers_gradient(tmp_path, family):
    path = write_family(tmp_path, family, **SETTINGS[family])
    learner, sampler = make_learner(path, grpo(), activation_checkpointing=True), planted_model(path)
    group = as_sampled(random_group(learner.chat, 5, episodes=3), sampler)
    outcome, gradient = tree_step(learner, [Group.unpack(group.pack())])
    assert mismatch_kl(outcome) < 1e-9
    assert_gradient_is_the_samplers(gradient, sampler, [group], learner.chat)
    metrics = routing_metrics(outcome.sums)
    assert metrics["routing_replayed_share"] == 1
    assert 0.6 < metrics["routing_mismatch"] < 0.98  # By chance, one choice in six agrees.

    for episode in group.episodes:
        for turn in episode.turns:
            turn.routes = b""
    outcome, _ = tree_step(learner, [group])
    assert mismatch_kl(outcome) > 1e-4
    assert routing_metrics(outcome.sums)["routing_replayed_share"] == 0
    assert routing_metrics(outcome.sums)["routing_mismatch"] is None


def test_where_records_of_a_prefix_disagree_the_first_holds_however_they_are_packed(qwen):
    learner = make_learner(qwen)
    groups = [as_sampled(random_group(learner.chat, seed, seed, episodes=3), shift=seed) for seed in range(2)]
    as_sampled(Group(episodes=groups[0].episodes[1:]), shift=2)
    whole, gradient = tree_step(learner, groups)
    apart, other = tree_step(make_learner(qwen, token_budget=60), groups[::-1])
    assert apart.sums["tree_tokens"] > whole.sums["tree_tokens"]
    torch.testing.assert_close(other, gradient, atol=1e-5, rtol=0)

    batches = [GroupBatch(group, learner.chat, infopo()) for group in groups]
    attach_routes(batches)
    first, last = batches[0].sequences[0], batches[1].sequences[-1]
    assert (replaying_pass([first]).routes == planted_routes(first.ids)[:-1]).all()
    routes = replaying_pass([last]).routes
    assert (routes[0] == planted_routes(last.ids)[0]).all()
    assert (routes[-1] == planted_routes(last.ids, 1)[-2]).all()
    probes = [replaying_pass([probe]).routes for probe in batches[0].probes]
    assert all((probe[0] == routes[0]).all() for probe in probes)
    assert any((probe[-1] == -1).all() for probe in probes)


def test_routers_choose_for_tokens_without_a_record_and_wrong_records_are_refused(qwen):
    policy = make_learner(qwen).policy

    def scored(routes):
        return score_sequences(policy, [with_routes(TEXT, routes)], 100)[0].logprobs

    planted = planted_routes(TEXT.ids)[:-1].astype(int)
    free, forced = (flat_logprobs(model(qwen), TEXT) for model in (plain_model, planted_model))
    torch.testing.assert_close(scored(planted), forced)
    for routes in (None, planted * 0, planted * 0 - 1):
        torch.testing.assert_close(scored(routes), free)
    partly = scored(np.where(np.arange(6)[:, None, None] < 4, -1, planted))
    torch.testing.assert_close(partly[:2], free[:2])
    assert (partly[2:] - free[2:]).abs().max() > 1e-3
    for routes in (planted[1:], planted[:, :1], planted[:, :, :1], planted + 1):
        with pytest.raises(RunError, match=r"The (engine|sampler)"):
            scored(routes)


def test_a_block_that_chooses_from_the_logits_of_a_linear_router_is_replayed_too(tmp_path):
    learner = make_learner(write_family(tmp_path, "jamba", **SETTINGS["jamba"]), grpo())
    group = random_group(learner.chat, 1, episodes=2)
    free = tree_step(learner, [group])[0]
    forced = tree_step(learner, [as_sampled(group)])[0]
    assert routing_metrics(forced.sums)["routing_replayed_share"] == 1
    assert forced.sums["entropy"] != free.sums["entropy"]


def test_the_reference_model_routes_for_itself(qwen):
    learner = make_learner(qwen, grpo(), loss=LossOptions(kl=1.0), reference=qwen, lora_rank=2)
    group = random_group(learner.chat, 1, episodes=2)
    for episode in group.episodes:
        episode.reward = 1.0
    assert tree_step(learner, [group])[0].sums["loss"] == pytest.approx(0, abs=1e-6)
    assert tree_step(learner, [as_sampled(group)])[0].sums["loss"] > 1e-3


def test_the_load_counts_each_trained_token_once(qwen):
    """Neither probes, the reference model, the pass for old log-probabilities nor recomputation add to it."""
    options = {"activation_checkpointing": True, "minibatches": 2, "loss": LossOptions(kl=0.1), "reference": qwen}
    learner = make_learner(qwen, **options)
    group = as_sampled(random_group(learner.chat, 5, episodes=3))
    batch = GroupBatch(group, learner.chat, grpo())
    prefixes = {tuple(text.ids[:end]) for text in batch.sequences for end in range(1, len(text.ids))}
    expected = np.bincount(np.concatenate([planted_routes(prefix)[-1, 0] for prefix in prefixes]))
    for _ in range(2):
        sums = tree_step(learner, [group])[0].sums
        assert [sums[f"experts/load/0/{expert}"] for expert in range(4)] == expected.tolist()


def test_a_pass_carries_the_routes_of_its_nodes_and_not_of_the_whole_step():
    table = np.ones((100_000, 2, 2), np.int16)
    sequence = RoutedSequence(np.arange(5), np.array([4]), table=table, rows=np.arange(4))
    train_pass = replaying_pass([sequence], [sequence])
    assert train_pass.routes.tolist() == table[:4].tolist()
    assert len(pickle.dumps(train_pass)) < table.nbytes / 10


def test_the_metrics_of_a_known_load():
    loads = [[6, 2, 0, 0], [2, 2, 2, 2]]
    sums = Counter({f"experts/load/{i}/{j}": count for i, load in enumerate(loads) for j, count in enumerate(load)})
    sums.update({"experts/routed": 8, "experts/replayed": 4, "experts/overridden": 1})
    expected = {"expert_imbalance": 2, "idle_expert_share": 0.25, "routing_replayed_share": 0.5}
    assert routing_metrics(sums) == expected | {"routing_mismatch": 0.25}
    assert routing_metrics(Counter(tokens=5)) == {}


@pytest.mark.slow
def test_two_ranks_replay_when_one_has_nothing_to_train_on(qwen, tmp_path):
    on_two_ranks(replaying_rank, [qwen], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("replay", [True, False])
def test_a_run_replays_what_its_engine_reports_unless_it_is_told_not_to(qwen, tmp_path, monkeypatch, replay):
    """The engine reports experts that it did not use, so replaying them causes the mismatch."""
    generate = EmbeddedEngine.generate

    async def reporting(self, requests):
        return [
            replace(reply, routed_experts=planted_routes(request.prompt + reply.ids)[request.routes_from : -1])
            if request.routes_from is not None and request.episode != SELF_CHECK
            else reply
            for request, reply in zip(requests, await generate(self, requests), strict=True)
        ]

    monkeypatch.setattr(EmbeddedEngine, "generate", reporting)
    keys = ["steps=1", "rollout.groups=1", "rollout.max_turns=2", "sampling.max_tokens=4", "eval.every=0"]
    commands.train(tmp_path, *keys, f"model.path={qwen}", f"learner.replay_routing={str(replay).lower()}").json()
    (line,) = commands.metrics(tmp_path)
    assert line["routing_replayed_share"] == replay
    assert (line["mismatch_kl"] > 1e-6) == replay
    assert 1 < line["expert_imbalance"] <= 2
    assert line["idle_expert_share"] < 0.5


def test_a_layer_of_zeros_is_no_record_where_each_token_has_one_expert(tmp_path):
    policy = make_learner(write_family(tmp_path, "qwen3_moe", num_experts_per_tok=1)).policy
    zeros = planted_routes(TEXT.ids)[:-1, :, :1].astype(int) * 0
    free, uncaptured, forced = (
        score_sequences(policy, [with_routes(TEXT, routes)], 100)[0].logprobs for routes in (None, zeros, zeros + 1)
    )
    torch.testing.assert_close(uncaptured, free)
    assert not torch.allclose(forced, free)
