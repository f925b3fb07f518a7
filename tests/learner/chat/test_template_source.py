"""Tests `model.chat_template`: where a template comes from, what is refused, and what a run keeps of it."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.jobs.packaging import RECIPE, package_job
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.resuming import with_run_settings
from counterturn.envs import Episode, InputError
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.chat.template import QUESTION, TOOLS
from counterturn.learner.options.model import ModelOptions

from support.commands import TERSE, groups, here, train
from support.real_templates import real_template
from support.templates import CALLING

BRIEF = ["steps=1", "eval.every=0", "rollout.groups=1", "rollout.max_turns=1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools.jinja").write_text(CALLING)


def chat_with(source, model=TERSE):
    return Chat.load(ModelOptions(path=str(model), chat_template=source))


def donor(place):
    shutil.copytree(TERSE, place)
    shutil.copy("tools.jinja", Path(place, "chat_template.jinja"))
    return Path(place)


@pytest.mark.parametrize("source", ["tools.jinja", "donor"])
def test_a_file_or_another_model_gives_a_model_without_a_template_one_with_tools(source):
    donor("donor")
    (donor("base") / "chat_template.jinja").unlink()
    chat = chat_with(source, "base")
    chat.require_calls(TOOLS)
    assert "Looks up." in chat.tokenizer.decode(chat.next_context(Episode(prompt=QUESTION, tools=TOOLS), []))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (real_template("qwen2_5"), r"writes <\|im_start\|>, <\|im_end\|>, which the model's tokenizer lacks"),
        (real_template("gemma3"), "writes <start_of_turn>, <end_of_turn>, which"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "could not end its turn"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("Not a template.", "leaves out"),
        ("", "holds no chat template"),
        (None, "No such file"),
    ],
    ids=["qwen", "gemma", "endless", "broken", "prose", "empty", "missing"],
)
def test_a_template_that_does_not_fit_is_refused(text, message):
    if text is not None:
        Path("other.jinja").write_text(text)
    with pytest.raises(InputError, match=rf"model.chat_template=other.jinja cannot be used.*{message}"):
        chat_with("other.jinja")


def test_a_run_renders_with_it_is_tied_to_it_and_exports_it(tmp_path):
    model = shutil.copytree(TERSE, tmp_path / "older")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ 'stale' }}"}))
    keys = [*BRIEF, f"model.path={model}", "model.chat_template=tools.jinja", "learner.lora_rank=2"]
    train(out := tmp_path / "run", *keys).json()
    for name in ("model", "adapter"):
        assert (tokenizer := AutoTokenizer.from_pretrained(out / name)).chat_template == CALLING
        assert json.loads((out / name / "tokenizer_config.json").read_text())["chat_template"] == CALLING
    assert tokenizer.decode(groups(out)[0].episodes[0].turns[0].suffix).endswith("<|end|>\n<|assistant|>\n")
    Path("tools.jinja").write_text(CALLING + " ")
    for result in (train(out, *keys, "steps=2"), here("eval", out, "--debug")):
        assert result.code == 2
        assert "tools.jinja differs" in result.err


def test_a_template_from_the_hub_is_pinned_to_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, old, new = tmp_path / "hub" / "models--some--donor", "a" * 40, "b" * 40
    donor(repository / "snapshots" / old)
    shutil.copytree(TERSE, repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(old)
    train(out := tmp_path / "run", *BRIEF, "model.chat_template=some/donor").json()
    (repository / "refs" / "main").write_text(new)
    resumed = with_run_settings(load_recipe("demo", ["model.chat_template=some/donor"]), RunFolder(out))
    assert resumed.model.chat_template == f"some/donor@{old}"
    assert (out / "model" / "chat_template.jinja").read_text() == CALLING


@pytest.mark.parametrize(("source", "sent"), [("tools.jinja", "tools.jinja"), ("donor", "donor/chat_template.jinja")])
def test_a_job_is_sent_the_template_and_no_weights(tmp_path, source, sent):
    donor("donor")
    (job := tmp_path / "job").mkdir()
    package_job("demo", [f"model.chat_template={source}"], job)
    model = load_recipe(str(job / RECIPE)).model
    assert model.chat_template == str(job / source)
    assert Chat.load(model).supplied_template == (job / sent).read_text() == CALLING
    assert list(job.rglob("*.safetensors")) == []
