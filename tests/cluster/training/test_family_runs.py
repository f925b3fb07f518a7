"""Models of six families, trained on two ranks."""

import pytest
import torch

from support.commands import SIZES, forked, here, metrics
from support.learning import assert_equals_flat, make_learner, random_group, tree_step
from support.models import plain_model, write_family
from support.ranks import on_two_ranks

PATHS = {
    "qwen3_moe": "tree",
    "gemma3": "tree",
    "gpt_oss": "tree",
    "gemma4_text": "tree",
    "bloom": "flat",
    "lfm2": "flat",
}
RUN = [*SIZES, "rollout.groups=2", "rollout.max_turns=2", "sampling.max_tokens=4", "eval.every=0", "learner.lr=1e-3"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: write_family(tmp_path_factory.mktemp(family), family) for family in PATHS}


def gradient_rank(rank, paths, _):
    """The ranks have different numbers of sequences and of micro-batches."""
    for path in paths:
        learner = make_learner(path, ranks=2, token_budget=600, activation_checkpointing=True)
        groups = [random_group(learner.chat, 1, 0, episodes=2), random_group(learner.chat, 2, 1, episodes=3)]
        assert_equals_flat(path, learner, groups, *tree_step(learner, [groups[rank]]))


@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_plain_transformers(models, tmp_path):
    on_two_ranks(gradient_rank, list(models.values()), tmp_path)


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


@pytest.mark.parametrize(("family", "context"), [("qwen3_moe", 2048), ("bloom", 8192)])
def test_check_says_which_path_a_model_takes(models, family, context):
    plan = here("check", "demo", *RUN, f"model.path={models[family]}", "--json").json()
    assert (plan["forward_path"], plan["max_context"]) == (PATHS[family], context)
    assert "prefix tree" in plan["forward_path_reason"]
