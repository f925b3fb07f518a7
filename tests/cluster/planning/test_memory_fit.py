"""Refusals of plans that will not fit. The GPUs are made up, and the models have a configuration and no weights."""

import importlib.util
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.capacity import UNLIMITED
from counterturn.cluster.planning.memory import GIB
from counterturn.cluster.planning.memory_fit import PlanMemory
from counterturn.cluster.planning.placement import place
from counterturn.cluster.planning.plan import make_plan
from counterturn.envs import InputError

from support.commands import GAMES, here, train
from support.models import plain_model
from support.real_sizes import write_config
from support.tracing import gpu_bytes, gpu_recipes

UNCHECKPOINTED = "learner.activation_checkpointing=false"


@pytest.fixture(scope="module")
def large(tmp_path_factory, tiny):
    """The keys of a run of a Llama of 8.03e9 weights, whose files hold only those of a tiny one."""
    config = plain_model(tiny).config
    config.update({"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256})
    config.update({"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False})
    config.max_position_embeddings = 2**18
    config.save_pretrained(folder := shutil.copytree(tiny, tmp_path_factory.mktemp("large") / "model"))
    return ["device=cuda", f"model.path={folder}", "learner.lr=1e-6", "learner.token_budget=2048"]


def have_gpus(monkeypatch, count, gib=80, vllm=True):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: vllm if name == "vllm" else find(name, *more))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * GIB))


def memory_of(*keys):
    return PlanMemory(make_plan(load_recipe("demo", keys), training=True, cluster=UNLIMITED, to_run=False))


def test_check_estimates_memory_and_refuses_what_cannot_fit_with_both_numbers(large, monkeypatch):
    have_gpus(monkeypatch, 9)
    arguments = ["check", "demo", *large, "rollout.max_context=2048"]

    assert re.search("need 119.7 GiB, .* a GPU has 80.0", here(*arguments).err)  # 16 bytes for each weight
    plan = here(*arguments, "learner.ranks=8", "--json").json()
    assert plan["placement"]["learner"] == {"actors": 8, "gpus": 1, "cpus": 0}
    expected = {"rank_state": 14.96, "rank_host": 0, "replica_weights": 14.96, "replica_context": 0.25}
    assert {key: plan["memory_gib"][key] for key in expected} == pytest.approx(expected, abs=0.01)
    assert (plan["can_run"], plan["warnings"]) == (True, [])
    assert "may need" in here(*arguments, "learner.ranks=2", UNCHECKPOINTED).err
    assert plan["token_budget"] == 2048
    assert here(*arguments, "learner.ranks=8", "learner.token_budget=0", "--json").json()["token_budget"] >= 8192
    assert "8, each with 1 GPU" in here(*arguments, "learner.ranks=8").out
    offloaded = here(*arguments, "learner.ranks=8", "learner.cpu_offload=true", "--json").json()["memory_gib"]
    assert (offloaded["rank_state"], offloaded["rank_host"]) == (0, plan["memory_gib"]["rank_state"])

    shared = [*arguments, "rollout.engine=vllm", "rollout.share_gpu=true", "learner.lora_rank=8"]
    assert "keeps 15.2 GiB, and vLLM takes 85%" in here(*shared, "rollout.gpu_memory=0.85").err
    assert here(*shared, "rollout.gpu_memory=0.75", "--json").json()["share_gpu"]


@pytest.mark.parametrize("command", ["train", "sft"])
def test_a_run_that_will_not_fit_is_refused_before_anything_is_written(large, monkeypatch, tmp_path, command):
    have_gpus(monkeypatch, 2)
    result = here(command, "demo", *large, "--out", tmp_path / "run")
    assert result.code == 2
    assert re.search("need 119.7 GiB, .* a GPU has 80.0. It fits with .*learner.lora_rank=32", result.err)
    assert ("learner.ranks" in result.err) == (command == "train")  # sft has no ranks.
    assert not (tmp_path / "run").exists()


def test_a_run_that_has_a_checkpoint_is_warned_and_resumes(monkeypatch, tmp_path):
    train(tmp_path / "run", "steps=1").json()
    monkeypatch.setattr("counterturn.cluster.runtime.gpu_sizes.gpu_sizes", lambda _: [GIB])
    assert train(tmp_path / "new").code == 2
    resumed = train(tmp_path / "run")
    assert resumed.json()["steps"] == 2 and "a GPU has 1.0" in resumed.err


def test_check_sizes_a_recipe_on_a_laptop_that_has_a_small_gpu_and_no_vllm(large, monkeypatch):
    have_gpus(monkeypatch, 1, gib=8, vllm=False)
    keys = ["learner.ranks=8", "rollout.engine=vllm", "rollout.max_context=2048"]
    plan = here("check", "demo", *large, *keys, "--json").json()
    assert not plan["can_run"] and plan["memory_gib"]["gpu"] > 15


@pytest.mark.parametrize(
    ("keys", "remedies"),
    [
        (
            f"learner.ranks=8 learner.token_budget=16384 {UNCHECKPOINTED} rollout.max_context=2048",
            1,
        ),
        ("learner.ranks=4 learner.activation_checkpointing=true rollout.max_context=81920", 5),
    ],
)
def test_every_remedy_that_a_refusal_names_makes_the_plan_fit(large, keys, remedies):
    with pytest.raises(InputError) as refusal:
        memory_of(*large, *keys.split()).require_fit([80 * GIB])
    named = str(refusal.value).partition("It fits with")[2].split(";")
    assert len(named) == remedies
    for remedy in named:
        assert memory_of(*large, *keys.split(), *re.findall(r"[\w.]+=\w+", remedy)).require_fit([80 * GIB]) == []


def test_a_models_own_limit_on_tokens_and_a_smaller_gpu_among_others_only_warn(large):
    keys = [*large, "learner.ranks=8", "learner.activation_checkpointing=true"]
    (warning,) = memory_of(*keys).require_fit([80 * GIB])
    assert re.search(r"262,656 tokens at once may need .* It fits with .*rollout.max_context=\d+", warning)
    (warning,) = memory_of(*keys, "rollout.max_context=2048").require_fit([80 * GIB, 24 * GIB])
    assert "a GPU has 24.0" in warning
    assert "this is the smallest" in warning


def test_a_replica_or_a_helper_llm_that_will_not_fit_is_refused(large):
    with pytest.raises(InputError, match=r"A replica needs 15\.0 GiB .* 32\.0 for one whole context, within 50%"):
        keys = ["learner.ranks=8", "rollout.engine=vllm", "rollout.gpu_memory=0.5"]
        memory_of(*large, *keys).require_fit([80 * GIB])
    helper = ["device=cuda", f"env.name={GAMES.with_name('talks.py')}:Interview", "llm.user.engine=vllm"]
    helper.append(large[1].replace("model.path", "llm.user.model"))
    with pytest.raises(InputError, match=r"llm\.user needs 15\.0 GiB .* Raise llm\.user\.tensor_parallel"):
        memory_of(*helper).require_fit([16 * GIB])
    assert memory_of(*helper, "llm.user.tensor_parallel=2").require_fit([16 * GIB]) == []


def test_check_sizes_a_gpu_recipe_without_a_gpu_or_vllm_and_train_still_refuses_it(large, monkeypatch, tmp_path):
    have_gpus(monkeypatch, 0, vllm=False)
    arguments = ["infopo-akinator-16gpu", *large[:2], "model.template={}"]
    plan = here("check", *arguments, "--json").json()
    needed = plan["memory_gib"]["gpu"]
    assert (plan["can_run"], plan["cluster"]) == (False, False)
    text = here("check", *arguments).out
    assert "It needs 16 GPUs, and cannot run on this machine" in text
    assert f"at least {needed:.1f} GiB" in text
    assert "needs vLLM" in here("check", *arguments, "--live").err
    assert "needs vLLM" in here("train", *arguments, "--out", tmp_path / "run").err

    have_gpus(monkeypatch, 16, needed + 0.01)
    assert here("check", *arguments).code == 0
    have_gpus(monkeypatch, 16, needed - 0.01)
    assert here("check", *arguments).code == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_recipes())
def test_a_gpu_recipe_fits_the_gpus_that_it_names(name, tmp_path):
    recipe = load_recipe(name)
    models = {"model.path": recipe.model.path} | {f"{key}.model": role.model for key, role in recipe.roles.items()}
    recipe = load_recipe(name, [f"{key}={write_config(model, tmp_path)}" for key, model in models.items()])
    placement = place(recipe, UNLIMITED, training=True)
    plan = SimpleNamespace(recipe=recipe, placement=placement, max_context=recipe.rollout.max_context)
    assert PlanMemory(plan).require_fit([gpu_bytes(name)]) == []
