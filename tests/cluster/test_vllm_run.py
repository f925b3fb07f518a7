"""The production path: real vLLM in a Ray actor, fed by two FSDP2 ranks."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from counterturn.cluster.recipe import MODELS

from support.commands import SMALL, apart, metrics

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("tied", "own"),
    [(True, "learner.ranks=2"), (False, "learner.ranks=2"), (True, "learner.lora_rank=4 rollout.share_gpu=true")],
)
def test_sampler_and_learner_agree_before_and_after_an_update(tmp_path, tied, own):
    path = shutil.copytree(MODELS / "starter", tmp_path / "starter")
    if not tied:
        model = AutoModelForCausalLM.from_pretrained(path)
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.save_pretrained(path)
    settings = [
        f"model.path={path}",
        "rollout.engine=vllm",
        *own.split(),
        "learner.lr=1e-3",
        "model.dtype=float32",
    ]
    out = tmp_path / "run"
    apart("train", "demo", *SMALL, *settings, "--out", out, "--json").json()
    before, *steps = metrics(out)
    assert max(line["self_check_gap"] for line in (before, *steps)) < 1e-4
    assert all(line["grad_norm"] > 0 and line["mismatch_kl"] < 1e-9 for line in steps)
