"""`counterturn audit`, with every actor in this process."""

import json
import shutil
from unittest import mock

import pytest
import torch

from counterturn.cluster.audit import playing
from counterturn.cluster.evaluation import offline_credit
from counterturn.cluster.evaluation.gradient_sample import GradientSample
from counterturn.cluster.store.atomic import locked
from counterturn.envs import InputError
from counterturn.envs.data.store import read_episodes

from support.commands import GAMES, contents, here
from support.models import write_model

pytestmark = pytest.mark.slow

LOCKS, AUDITS = GAMES.with_name("locks.py"), GAMES.with_name("audits.py")
FIRST_PIN = f"{AUDITS}:FirstPin"


@pytest.fixture(scope="module")
def lock(tiny):
    return ["demo", f"env.name={LOCKS}:Copied", f"model.path={tiny}", "sampling.max_tokens=1", "rollout.group_size=4"]


def audit(*arguments):
    return here("audit", *arguments, "--debug", "--json")


@pytest.fixture(scope="module")
def kept(lock, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit") / "kept"
    return out, audit(*lock, f"credit.method={FIRST_PIN}", "--groups", 12, "--out", out).json()


@pytest.fixture
def no_play(monkeypatch):
    monkeypatch.setattr(playing, "with_pools", lambda *_: pytest.fail("It played."))


def test_the_controls_and_a_method_that_knows_the_game(kept):
    methods = kept[1]["methods"]
    chance, forks, mine = methods["random"], methods["independent_forks"], methods["first_pin"]
    assert abs(chance["correlation"]) < 0.2 and forks["ceilings"]["correlation"] > 0.6
    assert forks["correlation"] == pytest.approx(forks["ceilings"]["correlation"], abs=0.1)
    assert (
        mine["ceilings"]["correlation"] == kept[1]["ceiling"] == pytest.approx(forks["ceilings"]["correlation"] ** 0.5)
    )
    assert mine["intervals"]["beyond_outcome"][0] > 0.3 and methods["grpo"]["beyond_outcome"] == 0


def test_the_gradient_tells_methods_like_grpo_from_noise_and_has_a_ceiling(kept):
    rows = {name: row["gradient"] for name, row in kept[1]["methods"].items()}
    assert [rows["grpo"]["grpo_cosine"], rows["grpo"]["over_grpo"]] == pytest.approx([1, 1])
    assert rows["rloo"]["grpo_cosine"] == pytest.approx(rows["dr_grpo"]["grpo_cosine"], abs=1e-4)
    assert rows["rloo"]["grpo_cosine"] > 0.9 > 0.4 > abs(rows["random"]["grpo_cosine"])
    ceiling, forks = kept[1]["gradient_ceiling"], rows["independent_forks"]
    assert 0 < ceiling["agreement"] <= 1 and ceiling["grpo_cosine"] > forks["grpo_cosine"] > 0.3


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (GradientSample, "of", torch.OutOfMemoryError),
        (offline_credit, "load_model", torch.OutOfMemoryError),
        (offline_credit, "choose_device", InputError),
    ],
)
def test_the_gradient_is_left_out_if_this_machine_cannot_give_it(lock, kept, no_play, monkeypatch, owner, name, error):
    arguments = [*lock, "--methods", "grpo", "--out", kept[0]]
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=error("No room.")))
    unfit, unasked = audit(*arguments), audit(*arguments, "--no-gradient")
    assert "--no-gradient. No room." in unfit.err and not unasked.err and unfit.json() == unasked.json()
    assert unasked.json()["methods"]["grpo"] == kept[1]["methods"]["grpo"] | {"gradient": None}


def test_it_says_what_it_skipped_and_why(kept):
    skipped = kept[1]["skipped"]
    assert set(skipped) == {"belief", "igpo", "ica", "fork", "cvt", "self_guide", "gae", "tree"}
    assert "gold_answer" in skipped["igpo"] and "evidence" in skipped["ica"] and "--methods cvt" in skipped["cvt"]


def test_it_counts_tokens(kept):
    out, result = kept
    played = [group for path in out.glob("plain/*") for group, _ in read_episodes(path)]
    forks = [branch for group in played for episode in group.episodes for branch in episode.branches]
    control = sum(len(fork.turns) for fork in forks if fork.origin["label"] == "control")
    assert result["tokens"] == {"episodes": 12 * 4 * 3, "forks": 3 * control}
    assert result["methods"]["independent_forks"]["tokens"]["branches"] == control
    assert result["methods"]["infopo"]["tokens"]["probes"] > 0 == sum(result["methods"]["grpo"]["tokens"].values())


def test_it_scores_again_without_playing(lock, kept, no_play):
    out, before = kept
    files = contents(out)
    assert audit(*lock, f"credit.method={FIRST_PIN}", "--out", out).json() == before
    keys = ["credit.first_pin.sign=-1", "credit.infopo.beta=0", "learner.lr=1e-5", "rollout.workers=2"]
    chosen = ["--methods", f"{FIRST_PIN},infopo", "--methods", f"gigpo+infopo,{AUDITS}:Random"]
    now, methods = audit(*lock, *keys, *chosen, "--out", out).json()["methods"], before["methods"]
    assert list(now) == ["first_pin", "infopo", "gigpo+infopo", f"{AUDITS}:Random", "random", "independent_forks"]
    assert now["first_pin"]["correlation"] == pytest.approx(-methods["first_pin"]["correlation"])
    assert [now[name]["correlation"] for name in ("infopo", "gigpo+infopo")] == [
        methods[name]["correlation"] for name in ("grpo", "gigpo")
    ]
    assert contents(out) == files


def test_a_folder_that_was_cut_short_is_completed(lock, kept, tmp_path):
    shutil.copytree(kept[0], out := tmp_path / "cut")
    (out / "plain" / "group-000003.parquet").unlink()
    with locked(out, ""):
        assert "Another audit is playing" in audit(*lock, "--methods", "grpo", "--out", out).err
    result = audit(*lock, "--methods", "grpo", "--out", out)
    assert "Playing 1 groups" in result.err and result.json()["methods"]["grpo"] == kept[1]["methods"]["grpo"]


@pytest.mark.parametrize(
    "change", ["env.pins=4", "sampling.temperature=0.5", "seed=1", "rollout.group_size=2", "--forks=4"]
)
def test_it_refuses_episodes_that_were_played_otherwise(lock, kept, no_play, change):
    result = audit(*lock, change, "--methods", "grpo", "--out", kept[0])
    assert result.code == 2 and f"{change.partition('=')[0]} was" in result.err


def test_a_model_counts_by_its_content(lock, kept, tiny, tmp_path, no_play):
    shutil.copytree(tiny, moved := tmp_path / "moved")
    arguments = [*lock, f"model.path={moved}", "--methods", "grpo", "--out", kept[0]]
    assert audit(*arguments).code == 0
    write_model(moved, initializer_range=0.1)
    assert "model.path was" in audit(*arguments).err


@pytest.mark.parametrize(
    ("header", "message"),
    [(None, "not an audit's folder"), ({"format": 2}, "newer Counterturn"), ({"format": 1}, "not as an audit wrote")],
)
def test_it_leaves_other_folders_alone(lock, tmp_path, no_play, header, message):
    (tmp_path / ("audit.json" if header else "notes.json")).write_text(json.dumps(header))
    files, result = contents(tmp_path), audit(*lock, "--methods", "grpo", "--out", tmp_path)
    assert result.code == 2 and message in result.err and contents(tmp_path) == files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"env.name={LOCKS}:Lock"], "needs an environment that can fork"),
        (["--methods", "ica"], "reports evidence"),
        (["--methods", "infpo"], "Did you mean infopo?"),
        (["--methods", "grpo", "credit.infopo.bta=1"], "Unknown key"),
        (["--forks", 0], "--forks must be"),
    ],
)
def test_mistakes_are_refused_before_any_play(lock, tmp_path, no_play, arguments, message):
    result = audit(*lock, *arguments, "--out", tmp_path / "new")
    assert result.code == 2 and message in result.err and not (tmp_path / "new").exists()


def test_methods_that_take_part_in_playing_get_episodes_of_their_own(lock, tmp_path, request):
    keys = [f"credit.cvt.{key}=" for key in ("nli", "pccc.outcome_model", "pccc.selection_model")]
    keys += ["credit.cvt.pccc.budget=9", "credit.fork.replays=1", "--methods", "fork,cvt,self_guide"]
    methods = audit(*lock, *keys, "--groups", 1, "--forks", 1, "--out", tmp_path).json()["methods"]
    assert methods["fork"]["tokens"]["branches"] == 4 * (3 + 2 + 1) and methods["cvt"]["tokens"]["branches"] > 0
    assert methods["self_guide"]["tokens"]["guidance"] == 4 * 3
    other = audit(*lock, "credit.fork.replays=2", "--methods", "fork", "--out", tmp_path).json()
    assert other["methods"]["fork"]["tokens"]["branches"] == 2 * 4 * (3 + 2 + 1)
    request.getfixturevalue("no_play")
    assert audit(*lock, *keys, "credit.self_guide.reward=0.2", "--out", tmp_path).json()["methods"] == methods


def test_the_demo_in_words():
    result = here("audit", "demo", "rollout.group_size=4", "--groups", 2, "--forks", 1, "--debug")
    assert result.code == 0, result.err
    assert all(word in result.out for word in ("bits", "igpo", "ceiling", "in probes", "Skipped ica", "true worth"))


def test_trained_branches_a_teacher_and_a_filter_are_audited(lock, tiny):
    methods = ["--methods", "tree,distill,grpo+ragen", f"credit.distill.teacher={tiny}"]
    rows = audit(*lock, *methods, "--groups", 4, "--forks", 2).json()["methods"]
    assert rows["tree"]["tokens"]["branches"] > 0 and 0 < rows["tree"]["gradient"]["grpo_cosine"] < 0.99
    assert rows["distill"]["tokens"]["probes"] > 0 == rows["grpo+ragen"]["tokens"]["probes"]
