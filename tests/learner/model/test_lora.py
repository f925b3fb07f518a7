import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from safetensors.torch import load_file

from counterturn.learner.model.experts import experts_in
from counterturn.learner.model.loading import trained_weights
from counterturn.learner.model.lora import Lora, adapted_weights, disable_adapter
from counterturn.learner.model.miniature import random_model
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.export import export_adapter, export_model
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_logprobs
from support.learning import assert_equals_flat, make_learner, random_group, tree_step
from support.models import ARCHITECTURES, family_config, plain_model, write_model

TEXT = TokenSequence.of([5, 6, 7], [70, 71, 72, 9])


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3.5"])
def test_an_adapter_trains_as_flat_does_and_is_exported_merged_and_alone(tmp_path, architecture):
    path = write_model(tmp_path / "base", **ARCHITECTURES[architecture])
    options = {"lora_rank": 4, "lora_alpha": 12, "lr": 1e-2, "activation_checkpointing": True}
    learner = make_learner(path, loss=LossOptions(kl=0.5), reference=path, **options)
    groups = [random_group(learner.chat, 5, episodes=4)]
    learner.step(groups, 1, 1)
    assert all(".lora_" in name for name, _ in learner.policy.full_weights())
    assert_equals_flat(path, learner, groups, *tree_step(learner, groups), reference=path)

    with torch.no_grad():
        base, trained = learner.policy.without_adapter(TrainPass([TEXT])), learner.policy(TrainPass([TEXT]))
        torch.testing.assert_close(base.logprobs, flat_logprobs(plain_model(path), TEXT))
        assert (base.logprobs - trained.logprobs).abs().max() > 0.01
        export_model(learner.policy, learner.chat, tmp_path)
        export_adapter(learner.policy, learner.chat, tmp_path / "adapter")
        for model in (plain_model(tmp_path), PeftModel.from_pretrained(plain_model(path), tmp_path / "adapter")):
            torch.testing.assert_close(flat_logprobs(model, TEXT), trained.logprobs)


def test_in_bfloat16_only_the_adapter_has_float32_weights(tiny):
    learner = make_learner(tiny, dtype=torch.bfloat16, lora_rank=4, lr=1e-6)
    assert learner.step([random_group(learner.chat, 5, episodes=4)], 1, 1).grad_norm > 0
    kinds = {(parameter.requires_grad, parameter.dtype) for parameter in learner.policy.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.filterwarnings("error:fan_in_fan_out")
@pytest.mark.parametrize(
    "family", ["qwen3_moe", "gpt_oss", "glm4_moe", "qwen2_moe", "phimoe", "gpt2", "falcon", "jamba"]
)
def test_peft_and_the_merged_weights_compute_what_an_adapted_model_of_any_family_does(tmp_path, family):
    lora, plain = Lora(3, 12), random_model(family_config(family), 0).eval()
    model, merged = copy.deepcopy(plain), copy.deepcopy(plain)
    lora.attach(model)
    adapter = trained_weights(model)
    assert not any(".gate." in name or "_gate." in name or ".router." in name for name in adapter)
    assert sum(weight.ndim == 3 for weight in adapter.values()) == 4 * len(list(experts_in(model)))
    with torch.no_grad():
        for weight in adapter.values():
            weight.normal_(std=0.05, generator=torch.Generator().manual_seed(weight.numel()))
        lora.save(adapter, "base", tmp_path, model)
        for each in adapted_weights(model):
            weight = lora.merge(each, *map(model.get_parameter, (each.weight, each.down, each.up)))
            merged.get_parameter(lora.plain_name(each.weight)).copy_(weight)
        base = flat_logprobs(plain, TEXT)
        with disable_adapter(model):
            torch.testing.assert_close(flat_logprobs(model, TEXT), base)
    trained = flat_logprobs(model, TEXT)
    assert (trained - base).abs().max() > 0.01
    torch.testing.assert_close(flat_logprobs(merged, TEXT), trained)

    loaded = PeftModel.from_pretrained(plain, tmp_path, is_trainable=True).eval()
    torch.testing.assert_close(theirs := flat_logprobs(loaded, TEXT), trained)
    for weight, gradient in zip(adapter.values(), torch.autograd.grad(trained.sum(), adapter.values()), strict=True):
        weight.data = gradient
    lora.save(adapter, "base", tmp_path)
    theirs.sum().backward()
    expected = {name.replace(".default", ""): weight.grad for name, weight in trained_weights(loaded).items()}
    torch.testing.assert_close(load_file(tmp_path / "adapter_model.safetensors"), expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_starts_the_same_on_the_meta_device_and_as_peft_starts_it():
    lora, real = Lora(4, 8), random_model(family_config("qwen3_moe"), 0).bfloat16()
    empty, theirs = copy.deepcopy(real).to("meta"), copy.deepcopy(real)
    lora.attach(real, 7)
    lora.attach(empty, 7)
    assert all(weight.is_meta for weight in empty.parameters())
    initial = dict(lora.initial_weights(empty, 7))
    torch.testing.assert_close(initial, trained_weights(real), atol=0, rtol=0)
    assert all(weight.any() == (".lora_A." in name) for name, weight in initial.items())
    torch.manual_seed(7)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]), theirs)
    linear = {name: weight for name, weight in initial.items() if weight.ndim == 2}
    torch.testing.assert_close(linear, trained_weights(theirs), atol=0, rtol=0)
