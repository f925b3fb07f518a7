"""Images from an environment, through sampler and learner, to the run's folder."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.methods.gigpo import GiGPO
from counterturn.envs import Episode, Group, Step, Turn
from counterturn.envs.benchmarks.research.game import DEMAND, RULES
from counterturn.envs.core.images import name_of, named
from counterturn.envs.hosting.results import checked
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.logprobs import score_sequences

from support import vision
from support.commands import forked, groups, here, metrics, untimed
from support.flat import turn_logprobs
from support.learning import assistant, load_chat, user
from support.models import plain_model
from support.vision import SEEING, picture, write_seeing_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SQLITE_DOC = Path("/usr/share/doc/sqlite3")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {name: write_seeing_model(tmp_path_factory.mktemp(name), name) for name in SEEING[:2]}


@pytest.fixture
def recipe(tmp_path, paths):
    settings = f"steps = 2\nmodel.path = '{paths['qwen3_vl']}'\nenv.name = '{vision.__file__}:Gallery'\n"
    settings += "rollout = {groups = 2, group_size = 4, max_lag = 0}\nsampling.max_tokens = 6\neval.every = 0\n"
    (tmp_path / "gallery.toml").write_text(settings + "learner.lr = 1e-3\ncheckpoint.every = 1\n")
    return tmp_path / "gallery.toml"


def train(recipe, out, *overrides):
    return here("train", recipe, *overrides, "--out", out, "--debug", "--json")


def largest_gap(path, episodes, chat=None):
    """Between the sampler and transformers' own forward pass."""
    model, chat = plain_model(path), chat or load_chat(path)
    with torch.no_grad():
        pairs = [pair for own in episodes for pair in zip(turn_logprobs(model, own, chat=chat), own.turns, strict=True)]
    return max((plain - torch.tensor(turn.logprobs)).abs().max().item() for plain, turn in pairs)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", "credit.method=infopo"),
        ("qwen3_vl", "credit.method=self_guide rollout.history_turns=1"),
        ("qwen3_vl", "credit.method=fork credit.fork.replays=1 loss.name=top_m"),
        ("idefics3", "credit.method=ica model.history=rerender learner.lora_rank=2"),
    ],
)
@pytest.mark.slow
def test_sampler_learner_and_transformers_agree_on_turns_with_images(
    recipe, paths, tmp_path, monkeypatch, name, settings
):
    monkeypatch.setattr("counterturn.actors.inference.hf.kv_cache.MAX_CHUNK_TOKENS", 7)
    train(recipe, tmp_path / "run", f"model.path={paths[name]}", *settings.split()).json()
    assert all(line["mismatch_kl"] < 1e-9 and line["grad_norm"] > 0 for line in metrics(tmp_path / "run"))
    episodes = [episode for group in groups(tmp_path / "run")[:2] for episode in group.episodes]
    assert all(turn.images and min(turn.suffix) >= 0 for episode in episodes for turn in episode.turns[:2])
    assert largest_gap(paths[name], episodes) < 1e-4


@pytest.mark.slow
def test_a_run_keeps_each_image_once_with_each_units_delta_and_resumes(recipe, tmp_path):
    out, whole = tmp_path / "run", tmp_path / "whole"
    train(recipe, whole, "credit.method=ica").json()
    for steps in (1, 2):
        train(recipe, out, "credit.method=ica", f"steps={steps}").json()
    assert untimed(out) == untimed(whole)
    shown = {name for group in groups(out) for own in group.episodes for turn in own.turns for name in turn.images}
    assert {path.name: name_of(path.read_bytes()) for path in (out / "episodes" / "images").iterdir()} == {
        name: name for name in shown
    }

    stored = here("credit", out, "--json").lines()
    assert any(unit["delta"] for line in stored for unit in line["turns"][0]["details"]["evidence"])
    assert here("credit", out, "credit.ica.keep=1", "--json").lines() == stored
    assert all(
        "gain" in line["turns"][0]["parts"] for line in here("credit", out, "credit.method=infopo", "--json").lines()
    )
    assert (
        here("eval", recipe, f"model.path={out / 'model'}", "eval.episodes=2", "--debug", "--json").json()["failed"]
        == 0
    )

    (out / "episodes" / "images" / min(shown)).unlink()
    assert here("credit", out, "--json").lines() == stored
    assert min(shown) in here("credit", out, "credit.method=infopo").err


@pytest.mark.hub
def test_smolvlm_trains_two_steps_of_ica_through_ray_on_snapshots_of_real_pages(tmp_path):
    """As published it does not keep to the actions' syntax, so a few supervised steps on text teach it that."""
    pages, questions = ("lang_transaction.html", "limits.html"), ("Is COMMIT a keyword?", "Has a row a size limit?")
    lines = [
        {
            "messages": [
                {"role": "system", "content": RULES.format(budget=1)},
                user(f"Question: {question}"),
                assistant(f"fetch[{page}]"),
                user(f"The page.\n\n{DEMAND}"),
                assistant(f"Answer: {answer}"),
            ]
        }
        for question, page, answer in itertools.product(questions[:1], pages, ("yes", "no"))
    ]
    for name, own in (("taught", lines), ("asked", [{"question": own, "answer": "yes"} for own in questions])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    taught = [f"model.path={SMOLVLM}", f"sft.data={tmp_path / 'taught.jsonl'}", "steps=8", "learner.lr=1e-4"]
    start = here("sft", "research", *taught, "--out", tmp_path / "start", "--json").json()["model"]

    settings = f"model.path={start} model.images.size.longest_edge=1024 credit.method=ica learner.lr=1e-6 steps=2 "
    settings += "loss.name=gspo loss.ratio=turn loss.tool_weight=0.5 loss.answer_weight=0.5 sampling.max_tokens=12 "
    settings += f"env.mode=snapshot env.corpus={SQLITE_DOC} env.data={tmp_path / 'asked.jsonl'} env.holdout=0 "
    settings += f"env.budget=1 env.max_height=600 env.cache={tmp_path / 'cache'} "
    settings += "rollout.groups=1 rollout.group_size=6 eval.every=0"
    out = tmp_path / "run"
    forked("train", "research", *settings.split(), "--out", out, "--json").json()

    assert [line["mismatch_kl"] < 1e-7 for line in metrics(out)] == [True, True]
    assert any(line["grad_norm"] > 0 for line in metrics(out))  # A group may tie.
    seeing = [[own for own in group.episodes if own.turns[-1].images] for group in groups(out)]
    assert all(seeing)
    options = ModelOptions(path=start, images={"size": {"longest_edge": 1024}})
    learner = Policy.load(start, "cpu", torch.float32, PolicyOptions())
    work = GroupBatch(Group(episodes=seeing[0]), chat := Chat.load(options), CreditPipeline({}))
    scored = torch.cat([own.logprobs for own in score_sequences(learner, work.sequences, 8192)])
    gap = (scored - torch.tensor([value for turn in work.turns for value in turn.logprobs])).abs().max().item()
    plain = largest_gap(start, seeing[0][:1], chat)
    print(f"The sampler's largest gap is {gap} to the learner, and {plain} to transformers.")
    assert max(gap, plain) < 1e-3


def test_gigpo_takes_two_pictures_for_two_states():
    def seeing(number, reward):
        first = Turn(message={}, observation=named([user("The page:") | {"images": [picture(number)]}], {}))
        return Episode(prompt=[], turns=[first, Turn(message={}, reward=reward)], reward=reward)

    methods = CreditPipeline({"gigpo": GiGPO(standardize="outcome")})
    for other, expected in ((0, 0.5), (2, 0)):
        group = Group(episodes=[seeing(0, 1), seeing(other, 0)])
        assert methods.credit(group, methods.probes(group), (), ()).parts["turn"][1] == expected


@pytest.mark.parametrize("images", [picture(0), [Path("page.png")], [picture(0), "page.png"]])
def test_images_in_another_form_get_a_message_that_names_the_right_one(images):
    with pytest.raises(TypeError, match="a list of PNG or JPEG files as bytes"):
        checked("step", Step([user("") | {"images": images}]))


def test_a_packed_group_holds_each_image_once():
    file, episodes = picture(0, (200, 200)), [Episode(prompt=[]) for _ in range(8)]
    for episode in episodes:
        episode.prompt = named([{"role": "user", "content": "", "images": [bytes(bytearray(file))]}], episode.images)
    packed = Group(episodes=episodes).pack()
    assert len(packed) < 1.1 * len(file)
    assert Group.unpack(packed).episodes == episodes


def test_images_come_from_another_interpreter_too(recipe, tmp_path, monkeypatch):
    (tmp_path / "actions.json").write_text('["a", "bb", "c"]')
    (tmp_path / "still.py").write_text(
        "from counterturn.envs import *\n"
        "class Still(Environment):\n"
        "    task_count = lambda self: 1\n"
        f"    reset = lambda self, task, seed: Start([dict(role='user', content='', images=[{picture(3)!r}])])\n"
        "    step = lambda self, action: Step(done=True)\n"
    )
    still = [f"env.name={tmp_path / 'still.py'}:Still", f"env.python={sys.executable}"]
    played = here("play", recipe, *still, "--actions", tmp_path / "actions.json", "--json").json()
    assert played["messages"][0]["images"] == [name_of(picture(3))]


def test_a_model_that_cannot_see_and_a_method_without_evidence_are_refused(recipe, tiny, tmp_path):
    for declared in ("true", "false"):
        result = here("check", recipe, f"model.path={tiny}", f"env.declared={declared}")
        assert result.code == 2 and "does not see them" in result.err
    assert "needs an environment that reports evidence" in here("check", "demo", "credit.method=ica").err


@pytest.mark.parametrize(
    ("file", "message"),
    [(picture(0)[:200], "not a whole"), (b"GIF89a", "not a whole"), (picture(0, (201, 1)), "at most 200 times")],
)
def test_a_bad_image_is_refused_where_it_enters(file, message):
    with pytest.raises(ValueError, match=message):
        name_of(file)
