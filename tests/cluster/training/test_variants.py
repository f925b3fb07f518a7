"""Whole runs with an adapter, a shared device, and the other architectures."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, Qwen3_5Config

from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.learner.actor import LearnerActor

from support.commands import TERSE, here, metrics, train
from support.models import plain_model, write_model

LORA = ["learner.lora_rank=4", "loss.kl=0.1", "learner.lr=1e-2"]


@pytest.mark.slow
def test_lora_sends_and_saves_the_adapter_alone_and_resumes(tmp_path, monkeypatch):
    sent, send = set(), LearnerActor.send
    monkeypatch.setattr(LearnerActor, "send", lambda rank, *own: sent.update(dict(own[0])) or send(rank, *own))
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(whole, *LORA).json()
    train(resumed, *LORA, "steps=1").json()
    train(resumed, *LORA, "learner.activation_checkpointing=true").json()
    assert sent and all(".lora_" in name for name in sent)
    assert max(line["self_check_gap"] for line in metrics(whole)) < 1e-4
    torch.testing.assert_close(*(load_file(out / "model" / "model.safetensors") for out in (whole, resumed)))

    merged = PeftModel.from_pretrained(plain_model(TERSE), whole / "adapter").merge_and_unload()
    torch.testing.assert_close(plain_model(whole / "model").state_dict(), merged.state_dict())
    assert not torch.equal(*(own.model.layers[0].mlp.up_proj.weight for own in (merged, plain_model(TERSE))))


def test_a_warm_start_trains_an_adapter(tmp_path):
    here("sft", "demo", "steps=2", "rollout.groups=1", "learner.lora_rank=4", "--out", tmp_path, "--json").json()
    assert all(weight.any() for weight in load_file(tmp_path / "adapter" / "adapter_model.safetensors").values())


def test_on_a_shared_device_the_replica_sleeps_while_the_learner_steps(tmp_path, monkeypatch):
    events = []
    for kind, names in ((EmbeddedEngine, ("sleep", "wake", "generate")), (LearnerActor, ("step", "free_memory"))):
        for name in names:
            method = getattr(kind, name)
            monkeypatch.setattr(kind, name, lambda *own, name=name, method=method: events.append(name) or method(*own))
    train(tmp_path, "rollout.share_gpu=true", "rollout.max_lag=2").json()
    assert " ".join(events).count("sleep step free_memory wake") == events.count("step") == 2
    assert [line["lag"] for line in metrics(tmp_path)[1:]] == [0, 0]


def test_qwen3_5_trains_from_the_folder_of_a_model_that_also_sees(tmp_path):
    text = plain_model(write_model(tmp_path / "base", "qwen3_5_text")).config.to_dict()
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    original = AutoModelForImageTextToText.from_config(config)
    original.save_pretrained(tmp_path / "base")
    settings = ["sampling.max_tokens=6", "rollout.max_turns=3", "eval.every=0", "learner.lr=1e-4"]
    train(tmp_path / "run", f"model.path={tmp_path / 'base'}", *settings).json()
    assert all(line["grad_norm"] > 0 and line["mismatch_kl"] < 1e-9 for line in metrics(tmp_path / "run"))
    before, after = (
        original.model.language_model.state_dict(),
        plain_model(tmp_path / "run" / "model").model.state_dict(),
    )
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)
    assert not torch.equal(after["norm.weight"], before["norm.weight"])
