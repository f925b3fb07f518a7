import pytest
import torch
from peft import PeftModel

from counterturn.learner.losses.policy import LossOptions
from counterturn.learner.training.export import export_adapter, export_model
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_logprobs
from support.learning import assert_equals_flat, make_learner, random_group, tree_step
from support.models import ARCHITECTURES, plain_model, write_model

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
