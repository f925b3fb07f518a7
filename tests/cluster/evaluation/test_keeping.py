"""The episodes of evaluations, in a run's folder and in a folder of their own."""

import asyncio
import json
import shutil
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest

from counterturn.actors.rollout.group import GroupRequest
from counterturn.actors.rpc.actor import ObjectLost
from counterturn.cluster.evaluation import held_out
from counterturn.cluster.evaluation.keeping import LOCK, keeping, keeping_if_possible
from counterturn.cluster.rollout.dispatcher import unplayed
from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.cluster.store.atomic import locked
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs import Group
from counterturn.envs.data.store import ROW_GROUP, read_columns, read_episodes

from support.commands import contents, here, train
from support.simulators import simulator
from support.viewing import episode, new_run, turn

KEYS = ("eval.every=1", "eval.attempts=2", "checkpoint.every=1", "checkpoint.keep=2")
LOOKOUT = f"env.name={Path(__file__).with_name('test_endpoint.py')}:Lookout"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("trained"), *KEYS).json()
    return RunFolder(out)


def played(path):
    return [group for group, _ in read_episodes(path)]


def texts(path):
    return [[episode.messages() for episode in group.episodes] for group in played(path)]


def demonstrate(out, *more):
    return here("eval", "demo", "eval.episodes=4", "--demonstrator", "--out", out, "--json", *more)


@pytest.mark.slow
def test_a_run_keeps_the_episodes_behind_each_held_out_score_apart_from_the_training_ones(trained):
    assert [trained.step_of(path) for path in trained.evaluation_files()] == [0, 1, 2]
    for line in trained.lines():
        groups = played(trained.evaluation_file(line["step"]))
        episodes = [episode for group in groups for episode in group.episodes]
        assert [len(group.episodes) for group in groups] == [2] * 4
        assert fmean(episode.reward for episode in episodes) == pytest.approx(line["eval_reward"])
        assert fmean(len(episode.turns) for episode in episodes) == line["eval_turns"]
        assert {turn.first_version for episode in episodes for turn in episode.turns} == {line["step"]}
    assert pq.read_table(trained.path / "episodes").num_rows == 24


@pytest.mark.slow
def test_a_resume_drops_the_evaluations_after_its_checkpoint_and_plays_them_again(trained, tmp_path):
    run = RunFolder(shutil.copytree(trained.path, tmp_path / "run"))
    shutil.rmtree(run.checkpoints.folder(2))
    (run.evaluations / ".step-000007.parquet").write_bytes(b"cut short")
    run.rewind()
    assert sorted(path.name for path in run.evaluations.iterdir()) == ["step-000000.parquet", "step-000001.parquet"]

    train(run.path, *KEYS).json()
    assert texts(run.evaluation_file(2)) == texts(trained.evaluation_file(2))


@pytest.mark.slow
def test_a_checkpoint_evaluated_into_a_folder_has_its_step_and_the_episodes_of_the_run(trained, tmp_path):
    result = here("eval", trained.path, "--checkpoint", "1", "--out", tmp_path, "--debug", "--json").json()
    folder = RunFolder(tmp_path)
    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert folder.lines() == [{key: value for key, value in trained.lines()[1].items() if key in folder.lines()[0]}]
    assert texts(folder.evaluation_file(1)) == texts(trained.evaluation_file(1))
    assert "holds a run of `counterturn eval`" in train(tmp_path).err


def test_a_model_behind_a_url_leaves_whole_groups_with_their_images_and_no_key(tmp_path, monkeypatch):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def reply(request):
        return "seen" if len(request["messages"]) > 1 else {"role": "assistant", "content": None, "tool_calls": [call]}

    monkeypatch.setenv("SERVED_KEY", "sk-not-to-be-kept")
    with simulator(reply) as server:
        model = (f"model.url={server.url}", "model.name=served", "model.key=SERVED_KEY")
        sizes = ("eval.episodes=12", "eval.attempts=3")
        first = here("eval", "demo", LOOKOUT, *model, *sizes, "--out", tmp_path / "out", "--json").json()
        again = here("eval", tmp_path / "out", "--json").json()
    folder = RunFolder(tmp_path / "out")
    groups = played(folder.evaluation_file(0))
    assert again == first
    assert folder.header()["player"] == "served"
    assert sorted((group.id, len(group.episodes)) for group in groups) == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert all(episode.success and len(episode.images) == 1 for group in groups for episode in group.episodes)
    assert len(list((folder.evaluations / "images").iterdir())) == 1
    assert not any(b"sk-not" in path.read_bytes() for path in folder.path.rglob("*") if path.is_file())


def test_out_takes_only_an_empty_folder_and_a_failed_evaluation_leaves_it_so(tmp_path):
    out = tmp_path / "out"
    assert demonstrate(out, "env.data=/nowhere.csv").code == 2
    assert not list(out.glob("*"))
    with locked(out / LOCK, ""):
        assert "Another process is evaluating" in demonstrate(out).err
    (out / "evaluations").mkdir()  # With the lock's folder, this is what a killed evaluation leaves.
    (out / "evaluations" / ".step-000009.parquet").touch()

    assert demonstrate(out).json()["episodes"] == 4
    assert RunFolder(out).header()["player"] == "the demonstrator"
    assert not list(out.rglob(".*"))
    assert "a finished evaluation" in here("status", out).err
    assert "single evaluations" in here("compare", tmp_path).err
    before = contents(tmp_path)
    for taken in (out, tmp_path, out / "recipe.toml"):
        assert "not an empty folder" in demonstrate(taken).err
    assert contents(tmp_path) == before


def test_a_group_is_read_without_the_rest_of_its_evaluation(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    with keeping(run, 3) as keep:
        for number in range(10 * ROW_GROUP):
            keep(Group(episodes=[episode(turn(f"\ud800{number}"))], id=number).pack())
        assert not run.evaluation_files()
    read, real = [], pq.ParquetFile.read_row_groups
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_groups", lambda file, *args: read.append(args[0]) or real(file, *args)
    )

    ((group, _),) = read_episodes(run.evaluation_file(3), only=[100])
    assert group.episodes[0].turns[0].message["content"] == "?100"
    assert read == [[100 // ROW_GROUP]]
    assert read_columns(run.evaluation_file(3), ["group"], only=[10**6]) == []


def test_an_evaluation_that_is_cut_short_leaves_no_file(tmp_path):
    run = new_run(tmp_path)
    with pytest.raises(KeyboardInterrupt), keeping(run, 3) as keep:
        keep(Group(episodes=[episode()] * ROW_GROUP).pack())
        raise KeyboardInterrupt
    assert not list(run.evaluations.iterdir())


@pytest.mark.parametrize("trouble", ["full at once", "full later", "removed"])
def test_a_run_goes_on_without_an_evaluation_that_cannot_be_written(tmp_path, monkeypatch, trouble):
    run = new_run(tmp_path)
    run.evaluations.mkdir()
    warnings = []
    monkeypatch.setattr("counterturn.cluster.evaluation.keeping.logger.warning", warnings.append)
    if trouble == "full at once":
        (run.evaluations / ".step-000003.parquet").symlink_to("/dev/full")
    elif trouble == "full later":
        (run.evaluations / "images").mkdir()
        (run.evaluations / "images" / ".step-000003").symlink_to("/dev/full")
    with keeping_if_possible(run, 3) as keep:
        for images in ({}, {"a.png": b"a"}, {}):
            keep(Group(episodes=[episode(images=images)] * ROW_GROUP).pack())
        assert bool(list(run.evaluations.glob(".*"))) == (trouble == "removed")
        shutil.rmtree(run.evaluations)
    assert len(warnings) == 1
    assert "step 3 are scored, but not kept" in warnings[0]

    with pytest.raises(TimeoutError), keeping_if_possible(run, 4):  # The evaluation's own errors still end it.
        raise TimeoutError
    assert not list(run.evaluations.iterdir())


def test_a_group_that_is_lost_with_its_node_does_not_end_the_evaluation():
    async def lost():
        raise ObjectLost

    failed = unplayed(GroupRequest(id=0, task=0, seed=0, sampling_seed=0, size=2), "It was set aside.")
    kept = []
    asyncio.run(held_out._fetch(Batch([PlayedGroup(failed.request, lost(), failed.stats), failed]), kept.append))
    assert kept == [failed.payload]
