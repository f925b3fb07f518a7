import json
import sys
from unittest import mock

import pytest

from counterturn.cluster.audit.folder import AuditFolder
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.experiments.compare import compare
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.env_info import inspect_envs
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs import InputError, RunError
from counterturn.envs.data.store import read_episodes

from support.commands import SMALL, here
from support.made_up_runs import write_run

QUIZZES = """
import json
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs import Environment, Start, Step, read_tasks

AT_IMPORT = json.loads(Path(__file__).with_name("import.json").read_text())


@dataclass
class Plain(Environment):
    data: str = ""
    more: Path | None = None
    log: Path | None = None

    def __post_init__(self):
        self.rows = read_tasks(self.data)
        self.beside = Path(__file__).with_name("beside.txt").read_text()

    def task_count(self):
        return len(self.rows)

    def reset(self, task, seed):
        self.row, self.hint = self.rows[task], self.more and self.more.read_text()
        return Start([{"role": "user", "content": self.row["question"]}])

    def step(self, action):
        if self.log:
            with self.log.open("a") as file:
                print(self.row["question"], file=file)
        return Step(done=True, success=self.row["question"].startswith("test"))


class Quiz(Plain):
    def tasks(self, split):
        return self.rows.split(split)

    def demonstrate(self, messages, seed):
        return "Yes."


class Cached(Quiz):
    def reset(self, task, seed):
        for path in map(Path, ["cache.json", "late.json", "set/log.jsonl", "run/metrics.jsonl"]):
            if path.exists():
                path.read_text()
        return super().reset(task, seed)

    def step(self, action):
        for name in ("late.json", "set/log.jsonl"):
            with open(name, "a") as file:
                print("{}", file=file)
        Path("cache.part").write_text(Path("late.json").read_text())
        Path("cache.part").replace("cache.json")
        return super().step(action)
"""


def save(path, questions):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"question": question}) + "\n" for question in questions))


TRAIN, TEST = [f"train {n}" for n in range(40)], [f"test {n}" for n in range(20)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"quiz.py": QUIZZES, "import.json": "1", "beside.txt": "1", "hint.md": "1"}.items():
        (tmp_path / name).write_text(text)
    save(tmp_path / "set/train.jsonl", [TEST[0], *TRAIN])
    save(tmp_path / "set/test.jsonl", TEST)
    return tmp_path


def surveyed(*keys):
    return inspect_envs(load_recipe("demo", ["env.name=quiz.py:Quiz", *keys]), training=True, evaluating=True)


def train(*keys):
    small = [*SMALL, "credit.method=grpo", "rollout.group_size=2", "sampling.max_tokens=2", "checkpoint.every=1"]
    return here("train", "demo", *small, "env.name=quiz.py:Quiz", *keys, "--out", "run", "--debug", "--json")


@pytest.mark.parametrize(
    "keys",
    [
        "env.data=set",
        "env.data=set/train.jsonl eval.data=set/test.jsonl",
        "env.data=set/train.jsonl eval.data=set/test.jsonl env.name=quiz.py:Plain",
        "env.data=set eval.data=set/test.jsonl",
        "env.data=set/train.jsonl eval.data=set",
    ],
)
def test_every_training_row_is_trained_on_and_no_held_out_one(keys):
    found = surveyed(*keys.split())
    (trained,), (held_out,) = found.train_tasks, found.eval_tasks
    assert list(trained.tasks) == list(range(1, 41))
    assert len(held_out.tasks) == 20


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("env.data=set env.name=quiz.py:Plain", "has a test split, which .*Plain would train on"),
        ("env.data=set/test.jsonl eval.data=set/test.jsonl", "would not be held out"),
        ("env.name=scienceworld eval.data=set/test.jsonl", "there is no such key"),
    ],
)
def test_a_recipe_that_would_train_on_held_out_rows_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        surveyed(*keys.split())


@pytest.mark.parametrize("python", [[], [f"env.python={sys.executable}"]], ids=["here", "another interpreter"])
def test_every_file_that_an_environment_reads_is_tied_to_the_run(folder, python):
    (folder / "log.jsonl").touch()
    data = surveyed("env.data=set", "env.more=hint.md", "env.log=log.jsonl", *python).data
    (folder / "log.jsonl").write_text("written by episodes")
    for name in ("set/train.jsonl", "set/test.jsonl", "hint.md", "beside.txt", "import.json"):
        before = (folder / name).read_text()
        (folder / name).write_text(before + "\n")
        with pytest.raises(RunError, match=f"{name} has changed"):
            data.require_unchanged()
        (folder / name).write_text(before)
        data.require_unchanged()
    save(folder / "set/train-2.jsonl", ["new"])
    with pytest.raises(RunError, match="/set has changed"):
        data.require_unchanged()


def test_a_corpus_is_tied_to_the_run_before_any_page_is_fetched(folder):
    (folder / "site").mkdir()
    (folder / "site/a.html").write_text("<p>Ann</p>")
    (folder / "q.csv").write_text("question,answer\n" + "".join(f"Who is {n}?,Ann\n" for n in range(50)))
    data = surveyed("env.name=research", "env.data=q.csv", "env.corpus=site", "env.cache=cache").data
    (folder / "site/a.html").write_text("<p>Bo</p>")
    with pytest.raises(RunError, match=r"a\.html has changed"):
        data.require_unchanged()


def test_a_file_may_change_if_the_recipe_says_so(folder):
    surveyed("env.data=set").data.store(folder, None, resumed=False)
    (folder / "beside.txt").write_text("2")
    with pytest.raises(InputError, match=r"beside\.txt has changed"):
        surveyed("env.data=set").data.require_as_stored(folder, None)
    surveyed("env.data=set", "checkpoint.ignore_files=beside.txt").data.require_as_stored(folder, None)


def test_a_resume_with_another_split_of_the_same_files_is_refused(folder):
    surveyed("env.data=set/train.jsonl").data.store(folder, None, resumed=False)
    (folder / "other.py").write_text(QUIZZES.replace("split(split)", "split(split, 0.5)"))
    with pytest.raises(InputError, match="has other training tasks"):
        surveyed("env.data=set/train.jsonl", "env.name=other.py:Quiz").data.require_as_stored(folder, None)


def test_an_audit_is_not_reused_after_its_environment_is_edited(folder):
    recipe, out = load_recipe("demo", ["env.name=quiz.py:Quiz", "env.data=set"]), folder / "audit"
    out.mkdir()
    AuditFolder(out, recipe, None, None).keep("plain", [])
    (folder / "quiz.py").write_text(QUIZZES.replace("done=True", "done=False"))
    with pytest.raises(InputError, match="the code of env was"):
        AuditFolder(out, recipe, None, None)


def test_a_file_that_is_reordered_stops_the_run_and_its_resume_until_it_is_put_back(folder):
    keys = ["env.data=set/train.jsonl", "eval.data=set/test.jsonl", "rollout.max_lag=0", "steps=3"]
    record, path = Monitor.record, folder / "set/train.jsonl"

    def reorder(monitor, line):
        record(monitor, line)
        if line["step"] == 1:
            save(path, [*TRAIN, TEST[0]])

    with mock.patch.object(Monitor, "record", reorder):
        stopped = train(*keys)
    assert stopped.code == 1
    assert "set/train.jsonl has changed since this run began" in stopped.err
    run = RunFolder(folder / "run")
    assert run.checkpoints.last() == 1

    refused = train(*keys)
    assert refused.code == 2
    assert "set/train.jsonl has changed since the run" in refused.err

    save(path, [TEST[0], *TRAIN])
    assert train(*keys).json()["eval_success"] == 1
    groups = [group for file in run.episode_files() for group, _ in read_episodes(file)]
    assert len({group.episodes[0].prompt[0]["content"] for group in groups} & set(TRAIN)) == len(groups) == 9
    assert not [name for line in run.lines() for name in line if "/" in name]


@pytest.mark.parametrize("python", [[], [f"env.python={sys.executable}"]], ids=["here", "another interpreter"])
def test_files_that_the_environment_writes_stop_neither_the_run_nor_its_resume(folder, python):
    (folder / "cache.json").write_text("{}")
    keys = ["env.name=quiz.py:Cached", "env.data=set", "eval.every=0", "rollout.groups=1", *python]
    assert train(*keys, "steps=1").json()["episodes"] == 2
    assert train(*keys, "steps=2").json()["episodes"] == 4
    tied = json.loads((folder / "run/data.json").read_text())["files"]
    assert {path.rpartition("/")[2] for path in tied} == {"train.jsonl", "test.jsonl", "beside.txt", "import.json"}


def test_results_may_be_saved_beside_a_data_sets_splits(folder):
    data = surveyed("env.data=set").data
    before = dict(data.folders)
    save(folder / "set/predictions.jsonl", ["new"])
    data.require_unchanged()
    assert surveyed("env.data=set").data.folders == before


def test_a_run_that_pooled_its_splits_and_has_no_record_exports_and_trains_no_further(folder):
    keys = ["env.data=set", "eval.every=0"]
    (folder / "set").rename(folder / "splits")
    save(folder / "set/all.jsonl", [*TEST, *TRAIN])
    train(*keys, "steps=1").json()
    (folder / "run/data.json").unlink()
    (folder / "set").rename(folder / "pooled")
    (folder / "splits").rename(folder / "set")
    assert train(*keys, "steps=1").json()["episodes"] == 6
    refused = train(*keys, "steps=2")
    assert refused.code == 2
    assert "was trained on other tasks" in refused.err


def test_compare_refuses_runs_whose_held_out_tasks_differ(folder):
    def run(name, *keys):
        out = write_run(folder / name, [0, 1], *keys)
        surveyed(*keys).data.store(out, None, resumed=False)
        return [out]

    first = run("first", "env.data=set")
    save(folder / "set/test.jsonl", TEST[::-1])
    save(folder / "set/train.jsonl", TRAIN[:30])
    notes = compare({"a": first, "b": run("reordered", "env.data=set")})["notes"]
    assert not [note for note in notes if "held-out" in note]

    save(folder / "set/test.jsonl", [*TEST[1:], "another"])
    with pytest.raises(InputError, match=r"first and .*edited were evaluated on different tasks"):
        compare({"a": first, "b": run("edited", "env.data=set")})
    notes = compare({"a": first, "b": run("apart", "env.data=set/train.jsonl", "eval.data=set/test.jsonl")})["notes"]
    assert f"The held-out data of {folder / 'apart'} is not that of {folder / 'first'}." in notes


def test_the_demonstrator_is_evaluated_on_eval_data_and_teaches_none_of_it(folder):
    save(folder / "both.jsonl", [*TEST, *TRAIN[:4]])
    keys = ["demo", *SMALL, "env.name=quiz.py:Quiz", "env.data=both.jsonl", "eval.data=set/test.jsonl", "env.log=log"]
    here("sft", *keys, "steps=1", "--out", "run", "--json").json()
    assert set((folder / "log").read_text().splitlines()) <= set(TRAIN)
    result = here("eval", *keys, "env.data=set/train.jsonl", "--demonstrator", "--json").json()
    assert (result["tasks"], result["success"]) == (8, 1)
