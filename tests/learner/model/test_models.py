import pytest
import torch
from safetensors.torch import load_file, save_file

from counterturn.envs import InputError
from counterturn.learner.model.loading import load_model, load_tokenizer

from support.models import write_model


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gpt2", {}, "architecture is gpt2"),
        ("gemma2", {}, "architecture is gemma2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_a_model_that_the_tree_would_get_wrong_is_refused(tmp_path, architecture, settings, reason):
    with pytest.raises(InputError, match=reason):
        load_model(write_model(tmp_path, architecture, **settings), torch.float32)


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
        load_tokenizer(str(tmp_path))
