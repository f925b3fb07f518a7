"""Models of six families, trained on two ranks."""

import pytest
import torch

from counterturn.actors.weight_sync import broadcast

from support.commands import forked, here, metrics
from support.exactness import gradient_rank, idle_rank
from support.models import plain_model, write_family
from support.ranks import on_two_ranks

PATHS = dict.fromkeys(["qwen3_moe", "gemma3", "gpt_oss", "gemma4_text", "deepseek_v3"], "tree") | {"lfm2": "flat"}
RUN = ["steps=2", "rollout.groups=2", "rollout.group_size=2", "rollout.max_turns=2", "sampling.max_tokens=4"]
RUN += ["eval.every=0", "learner.lr=1e-3"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: write_family(tmp_path_factory.mktemp(family), family) for family in (*PATHS, "bloom")}


@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_plain_transformers(models, tmp_path):
    on_two_ranks(gradient_rank, list(models.values()), tmp_path)


@pytest.mark.slow
def test_an_idle_rank_reduces_the_weights_that_only_long_sequences_reach(tmp_path):
    on_two_ranks(idle_rank, [write_family(tmp_path / "model", "deepseek_v4")], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", PATHS)
def test_it_trains_on_two_ranks(models, tmp_path, family):
    keys = [*RUN, f"model.path={models[family]}", "learner.ranks=2"]
    result = forked("train", "demo", *keys, "--out", tmp_path, "--json")
    result.json()
    assert ("takes the flat path" in result.err) == (PATHS[family] == "flat")
    steps = metrics(tmp_path)
    assert [line["step"] for line in steps] == [1, 2]
    assert min(line["grad_norm"] for line in steps) > 0
    assert max(line["mismatch_kl"] for line in steps) < 1e-6

    before, after = (plain_model(path).state_dict() for path in (models[family], tmp_path / "model"))
    torch.testing.assert_close(after, before, atol=5e-3, rtol=0)
    assert any(not torch.equal(after[name], before[name]) for name in before)


@pytest.mark.slow
def test_weights_that_a_family_keeps_in_float32_are_synced_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(broadcast, "ALONE_BYTES", 512)  # As at its real size, a router fills a bucket alone.
    keys = [*RUN, f"model.path={write_family(tmp_path / 'start', 'ernie4_5_moe')}", "model.dtype=bfloat16"]
    here("train", "demo", *keys, "--out", tmp_path / "run", "--debug", "--json").json()
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2]


@pytest.mark.parametrize(("family", "path", "context"), [("qwen3_moe", "tree", 2048), ("bloom", "flat", 8192)])
def test_check_says_which_path_a_model_takes(models, family, path, context):
    plan = here("check", "demo", *RUN, f"model.path={models[family]}", "--json").json()
    assert (plan["forward_path"], plan["max_context"]) == (path, context)
    assert "prefix tree" in plan["forward_path_reason"]


@pytest.mark.vllm
def test_vllm_is_refused_a_context_at_which_longrope_would_disagree(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    path = write_family(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=1024)
    keys = ["check", "demo", *RUN, f"model.path={path}", "rollout.max_context=2048", "--json"]
    assert here(*keys).json()["max_context"] == 2048
    assert "Above rollout.max_context=1024" in here(*keys, "rollout.engine=vllm").err
