"""The token budget and the checkpointing that are chosen for a rank's memory."""

from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from counterturn.cluster.planning.memory import GIB, rank_memory
from counterturn.cluster.planning.memory_choice import choose_memory_use
from counterturn.cluster.planning.model_sizes import ModelSizes
from counterturn.cluster.planning.rank_work import RankWork
from counterturn.learner.model.blocks.checkpointing import Recomputed, fixed_schedule
from counterturn.learner.options.learner import LearnerSection
from counterturn.learner.training import free_memory

from support.real_sizes import write_config

WORK = RankWork(options=LearnerSection(ranks=4), device="cuda", dtype=torch.bfloat16, longest=8192, probes=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelSizes.of(write_config("Qwen/Qwen3-8B", tmp_path_factory.mktemp("config")))


@pytest.mark.parametrize("gib", [55, 75, 135])
def test_each_size_of_pass_recomputes_the_least_that_fits(model, gib):
    use = choose_memory_use(model, WORK, gib * GIB)
    work = WORK.with_options(token_budget=use.token_budget)

    def fits(tokens, recomputed):
        return rank_memory(model, replace(work, alive=tokens, recomputed=recomputed)).peak <= gib * GIB

    assert use.schedule[0][1] == Recomputed(0, 0)
    assert use.schedule[-1][0] >= use.token_budget
    for tokens, (layers, attentions) in use.schedule:
        assert fits(tokens, Recomputed(layers, attentions))
        less = Recomputed(layers, attentions - 1) if attentions else Recomputed(layers - 1, 0)
        assert not (layers and fits(tokens, less))


def test_the_budget_grows_with_the_room_in_powers_of_two(model):
    budgets = [choose_memory_use(model, WORK, gib * GIB).token_budget for gib in range(20, 100, 8)]
    assert budgets == sorted(budgets)
    assert (budgets[0], budgets[-1]) == (1024, 32768)
    assert all(budget.bit_count() == 1 for budget in budgets)


def test_a_budget_is_raised_into_checkpointing_only_to_keep_probes_in_the_training_pass(model):
    with_probes = choose_memory_use(model, WORK, 75 * GIB)
    assert with_probes[:2] == (32768, 8192)
    for work in (replace(WORK, probes=False), WORK.with_options(minibatches=2)):
        assert choose_memory_use(model, work, 75 * GIB)[:2] == (8192, 8192)


def test_a_models_own_limit_on_tokens_does_not_lower_the_budget(model):
    assert choose_memory_use(model, replace(WORK, longest=2**18), 75 * GIB).token_budget >= 16384


@pytest.mark.parametrize("checkpointing", [False, True])
def test_what_the_recipe_sets_stays(model, checkpointing):
    work = WORK.with_options(token_budget=3000, activation_checkpointing=checkpointing)
    for gib in (1, 1000):
        assert choose_memory_use(model, work, gib * GIB) == (3000, 3000, fixed_schedule(checkpointing))


def test_a_hosts_share_is_steady_while_most_of_it_is_free_and_follows_a_containers_limit(monkeypatch, tmp_path):
    def found(available):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100, available=available))
        return free_memory.free_memory("cpu")

    monkeypatch.setattr(free_memory, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert [found(95), found(70), found(20)] == [50, 50, 16]
    (tmp_path / "memory.max").write_text("40\n")
    assert found(95) == 20


def test_a_teacher_takes_its_shard_in_the_compute_type_and_leaves_less_for_activations(model):
    taught = replace(WORK, teacher=model)
    assert rank_memory(model, taught).state - rank_memory(model, WORK).state == 2 * model.weights / 4
    roomy = [choose_memory_use(model, work, 75 * GIB).schedule[0][0] for work in (taught, WORK)]
    assert roomy[0] < roomy[1]
