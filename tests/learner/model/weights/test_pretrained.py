"""A model that is loaded and exported piece by piece is what `from_pretrained` and `save_pretrained` give."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from counterturn.envs import InputError
from counterturn.learner.model.loading import load_plain_model
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.sharding import empty_model_to_train
from counterturn.learner.model.weights import lazy, pretrained
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.training import export

from support.learning import load_chat
from support.models import plain_model, write_family, write_model
from support.ranks import on_two_ranks
from support.shards import EXACT, assert_loads_as_transformers, everything, exported, load, sharded_rank, stored

FAMILIES = {
    "qwen2_moe": {"num_experts": 11},  # Expert 10 sorts before 2. Its shared expert's gate has one row for two ranks.
    "mixtral": {},
    "gpt_oss": {},
    "gemma3": {},
    "deepseek_v3": {},
    "gpt2": {},
}
"""Between them: stacked and renamed experts, transposed weights, a wrapper, and buffers with and without a file."""


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(lazy, "PIECE_ELEMENTS", 5000)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {name: write_family(tmp_path_factory.mktemp(name), name, **sizes) for name, sizes in FAMILIES.items()}


def edit(folder, change):
    change(weights := load_file(Path(folder, "model.safetensors")))
    save_file(weights, Path(folder, "model.safetensors"))


@pytest.mark.slow
def test_two_ranks_read_only_their_rows_and_export_the_files_that_they_began_with(families, tmp_path):
    paths = [families[name] for name in ("qwen2_moe", "gpt_oss", "gpt2")]
    on_two_ranks(sharded_rank, paths, tmp_path)
    for number, path in enumerate(paths):
        merged, adapter = tmp_path / f"merged-{number}", tmp_path / f"adapter-{number}"
        by_peft = load_plain_model(str(adapter), torch.float32)
        torch.testing.assert_close(plain_model(merged).state_dict(), by_peft.state_dict())
        torch.testing.assert_close(everything(load(adapter).model), everything(by_peft), **EXACT)
        assert stored(merged).keys() == stored(path).keys()

        (out := tmp_path / f"from-checkpoint-{number}").mkdir()
        export.export_checkpoint(
            tmp_path / f"checkpoint-{number}", path, PolicyOptions(lora_rank=3), load_chat(path), out
        )
        torch.testing.assert_close(stored(out), stored(merged), **EXACT)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_family_loads_as_in_transformers_and_is_exported_in_its_own_layout(families, tmp_path, family):
    policy = assert_loads_as_transformers(path := families[family])
    torch.testing.assert_close(stored(exported(policy, tmp_path)), stored(path), **EXACT)
    assert_loads_as_transformers(path, torch.bfloat16, lora_rank=2)


def test_a_large_export_has_several_files_and_an_index(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 50_000)
    exported(load(tiny), tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {
        name: file.name for file in tmp_path.glob("*.safetensors") for name in load_file(file)
    }
    assert len(set(index["weight_map"].values())) == 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored(tiny).values())
    torch.testing.assert_close(everything(load(tmp_path).model), everything(plain_model(tiny)), **EXACT)
    assert_loads_as_transformers(tmp_path)

    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(InputError, match=r"Cannot load the model .*model-00002"):
        load(tmp_path)


EMBEDDING = "model.embed_tokens.weight"
FORMS = {
    "no prefix": lambda weights: weights.update({name[6:]: weights.pop(name) for name in list(weights)}),
    "bfloat16": lambda weights: weights.update({name: weight.bfloat16() for name, weight in weights.items()}),
    "only the head": lambda weights: weights.update({"lm_head.weight": weights.pop(EMBEDDING)}),
    "an equal head": lambda weights: weights.update({"lm_head.weight": weights[EMBEDDING].clone()}),
    "another head": lambda weights: weights.update(
        {"lm_head.weight": weights[EMBEDDING].index_fill(0, torch.tensor(300), 1)}
    ),
    "an unused tensor": lambda weights: weights.update({"mtp.scale": torch.ones(())}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_in_which_tied_models_are_published_load_as_in_transformers(tiny, tmp_path, form):
    edit(folder := shutil.copytree(tiny, tmp_path / "model"), FORMS[form])
    model = assert_loads_as_transformers(folder).model
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (form != "another head")


def test_a_model_in_torchs_own_format_loads(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    torch.save(stored(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_loads_as_transformers(folder)
    os.truncate(folder / "pytorch_model.bin", 5000)
    with pytest.raises(InputError, match=r"pytorch_model\.bin is damaged"):
        load(folder)


def test_the_language_part_of_a_larger_model_is_exported_under_its_own_names(tmp_path):
    start = write_model(tmp_path / "start", "qwen3_5_text")
    names = stored(start).keys()
    edit(start, lambda weights: weights.update({f"model.language_{name}": weights.pop(name) for name in names}))
    file = Path(start, "config.json")
    config = {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": json.loads(file.read_text())}
    file.write_text(json.dumps(config))
    assert stored(exported(assert_loads_as_transformers(start), tmp_path / "out")).keys() == names
    assert_loads_as_transformers(tmp_path / "out")


@pytest.mark.parametrize(
    ("settings", "whole"),
    [({"use_rslora": True}, False), ({"use_dora": True}, True), ({"modules_to_save": ["norm"]}, True)],
)
def test_an_adapter_of_peft_is_merged_as_peft_does(tiny, tmp_path, monkeypatch, settings, whole):
    adapted = get_peft_model(plain_model(tiny), LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.detach().normal_(std=0.1)
    adapted.save_pretrained(tmp_path)
    loads = []
    monkeypatch.setattr(pretrained, "load_plain_model", lambda *given: loads.append(given) or load_plain_model(*given))
    assert_loads_as_transformers(tmp_path)
    assert bool(loads) == whole


EXPERT = "model.layers.0.block_sparse_moe.experts.3"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda weights: weights.pop("model.norm.weight"), r"lacks 1 weights, such as model\.norm\.weight"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(1)}), r"norm\.weight the shape \(1,\)"),
        (lambda weights: weights.pop(f"{EXPERT}.w1.weight"), "gate_up_proj do not fit together"),
        (lambda weights: weights.pop(f"{EXPERT}.w2.weight"), r"down_proj the shape \(3, "),
        ("cut", "Cannot load the model"),
        ("gone", r"no file named model\.safetensors"),
    ],
)
def test_files_that_do_not_make_the_model_are_refused(families, tmp_path, damage, words):
    folder = shutil.copytree(families["mixtral"], tmp_path / "model")
    if damage == "cut":
        os.truncate(folder / "model.safetensors", 50_000)
    elif damage == "gone":
        (folder / "model.safetensors").unlink()
    else:
        edit(folder, damage)
    with pytest.raises(InputError, match=words):
        load(folder)


def test_a_policy_can_be_built_from_the_configuration_alone(tiny, tmp_path):
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    options = PolicyOptions(lora_rank=2)
    empty = Policy(empty_model_to_train(str(tmp_path), torch.bfloat16, options), "cpu", torch.bfloat16, options)
    layouts = (
        {
            name: (weight.shape, weight.dtype, weight.device, weight.requires_grad)
            for name, weight in policy.named_parameters()
        }
        for policy in (empty, load(tiny, torch.bfloat16, lora_rank=2))
    )
    assert next(layouts) == next(layouts)
