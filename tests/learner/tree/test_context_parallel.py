"""Ranks that share each pass give the credit and the gradient of plain transformers in one process."""

import pytest

from support.commands import SIZES, forked, here, metrics
from support.context_parallel import each_rank
from support.history import COUNTED, assert_each_group_was_trained_once
from support.models import write_family
from support.ranks import on_two_ranks
from support.vision import write_seeing_model


@pytest.mark.slow
def test_two_ranks_that_share_each_pass_give_the_flat_gradient(tmp_path):
    paths = {family: write_family(tmp_path / family, family) for family in ("gpt_oss", "qwen3_moe", "qwen3_5_text")}
    paths["one_kv_head"] = write_family(tmp_path / "llama", "llama", num_key_value_heads=1)
    paths["vision"] = str(write_seeing_model(tmp_path / "vision", "qwen3_vl"))
    on_two_ranks(each_rank, paths, tmp_path)


@pytest.mark.slow
def test_two_pairs_of_ranks_train_as_one_process_does_and_record_each_group_once(tmp_path):
    keys = ["train", "demo", *SIZES, COUNTED, "eval.every=0", "learner.lr=1e-5", "--json", "--out"]
    forked(*keys, tmp_path / "shared", "learner.ranks=4", "learner.context_parallel=2").json()
    assert_each_group_was_trained_once(tmp_path / "shared", 2, 3)
    here(*keys, tmp_path / "alone", "--debug").json()
    shared, alone = (next(line for line in metrics(tmp_path / name) if line["step"]) for name in ("shared", "alone"))
    assert alone["grad_norm"] > 0
    for key in ("grad_norm", "entropy", "credit_gain", "sampled_tokens"):
        assert shared[key] == pytest.approx(alone[key], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", ["learner.ranks=3", "learner.context_parallel=2"], "must be a divisor of learner.ranks=3"),
        ("llama", ["learner.ranks=3", "learner.context_parallel=3"], "does not divide the 4 heads"),
        ("bloom", ["learner.ranks=2", "learner.context_parallel=2"], "needs the prefix tree"),
    ],
)
def test_a_split_that_cannot_work_is_refused(tmp_path, family, keys, message):
    result = here("check", "demo", f"model.path={write_family(tmp_path, family)}", *keys)
    assert result.code == 2 and message in result.err
