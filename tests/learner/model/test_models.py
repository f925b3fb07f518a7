import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from counterturn.envs import InputError
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.loading import load_model
from counterturn.learner.options.model import ModelOptions

from support.models import write_model


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "quantised.*dequantize=True"),
        ("gemma3", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("t5", {}, "no causal language model of type t5"),
        ("bart", {}, "no causal language model of type bart"),
        ("bert", {"num_hidden_layers": 1}, "depends on later tokens"),
    ],
)
def test_a_model_that_no_path_would_get_right_is_refused(tmp_path, architecture, settings, reason):
    AutoConfig.for_model(architecture, **settings).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=reason):
        load_model(str(tmp_path), torch.float32)


def test_a_missing_weight_is_not_filled_at_random(tmp_path):
    write_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 1 weights, such as model\.norm\.weight"):
        load_model(str(tmp_path), torch.float32)


def test_a_model_needs_a_chat_template(tmp_path):
    write_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="no chat template"):
        Chat.load(ModelOptions(path=str(tmp_path)))
