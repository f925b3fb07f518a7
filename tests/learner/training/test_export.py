"""An export keeps the forms of the starting model's files, which every version that read those can read."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from counterturn.envs import InputError
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.loading import load_plain_model
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.export import export_adapter, export_model, write_merged

from support.models import plain_model, write_model

SEEING = Path(__file__).parents[2] / "stored" / "seeing"


def read(path):
    return json.loads(path.read_text())


def export(start, out, **model):
    """Exports a model whose adapter has random weights."""
    policy = Policy.load(str(start), "cpu", torch.float32, PolicyOptions(lora_rank=2))
    torch.manual_seed(0)
    for _, weight in policy.full_weights():
        weight.normal_(std=0.05)
    for name, write in (("model", export_model), ("adapter", export_adapter)):
        (out / name).mkdir(parents=True)
        write(policy, Chat.load(ModelOptions(path=str(start), **model)), out / name)


def test_the_configuration_and_tokenizer_stay_in_the_forms_of_transformers_4(tmp_path):
    start = Path(write_model(tmp_path / "start"))
    config, words = read(start / "config.json"), read(start / "tokenizer_config.json")
    del config["rope_parameters"], config["dtype"]
    scaling = {"rope_type": "linear", "factor": 2.0}
    config |= {"rope_theta": 1e6, "rope_scaling": scaling, "torch_dtype": "bfloat16"}
    words |= {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<|user|>"]}
    words["chat_template"] = (start / "chat_template.jinja").read_text()
    (start / "chat_template.jinja").unlink()
    (start / "config.json").write_text(json.dumps(config))
    (start / "tokenizer_config.json").write_text(json.dumps(words))

    export(start, tmp_path)
    assert read(tmp_path / "model" / "config.json") == config | {"torch_dtype": "float32", "dtype": "float32"}
    for folder in ("model", "adapter"):
        assert read(tmp_path / folder / "tokenizer_config.json") == words
        assert (tmp_path / folder / "tokenizer.json").read_bytes() == (start / "tokenizer.json").read_bytes()
        assert AutoTokenizer.from_pretrained(tmp_path / folder).chat_template == words["chat_template"]


def test_an_adapter_loads_as_its_merged_model_also_where_it_was_trained_on_an_adapter(tiny, tmp_path):
    export(tiny, tmp_path / "first")
    export(tmp_path / "first" / "adapter", second := tmp_path / "second")
    expected = plain_model(second / "model").state_dict()
    torch.testing.assert_close(load_plain_model(str(second / "adapter"), torch.float32).state_dict(), expected)
    write_merged(str(second / "adapter"), torch.float32, tmp_path / "whole")
    torch.testing.assert_close(plain_model(tmp_path / "whole").state_dict(), expected)

    for file in (tmp_path / "first" / "adapter").iterdir():  # As peft and the last release write one.
        if not file.name.startswith("adapter_"):
            file.unlink()
    chats = [Chat.load(ModelOptions(path=str(path))) for path in (tmp_path / "first" / "adapter", tiny)]
    assert chats[0].tokenizer.get_vocab() == chats[1].tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("sizes", "words"),
    [({"num_hidden_layers": 3}, "does not fit"), ({"hidden_size": 16}, "does not fit"), ({}, "itself")],
)
def test_an_adapter_with_the_wrong_base_model_is_refused(tiny, tmp_path, sizes, words):
    export(tiny, tmp_path)
    file = tmp_path / "adapter" / "adapter_config.json"
    base = write_model(tmp_path / "other", **sizes) if sizes else str(file.parent)
    file.write_text(json.dumps(read(file) | {"base_model_name_or_path": base}))
    with pytest.raises(InputError, match=words):
        load_plain_model(str(file.parent), torch.float32)


def test_an_export_keeps_the_image_settings_that_it_was_trained_with(tmp_path):
    export(shutil.copytree(SEEING, tmp_path / "start"), tmp_path, images={"size": {"longest_edge": 1024}})
    name = f"{'0' * 32}-900x700.png"
    paths = (tmp_path / "start", tmp_path / "model", tmp_path / "adapter")
    processors = [Chat.load(ModelOptions(path=str(path))).image_processor for path in paths]
    start, model, adapter = (
        image_processor.image_inputs({name: b""}).popitem()[1].count for image_processor in processors
    )
    assert start > model == adapter
