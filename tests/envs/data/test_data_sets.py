import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterturn.envs import InputError, read_tasks
from counterturn.envs.benchmarks.akinator.game import Akinator
from counterturn.envs.benchmarks.colbench.tasks import load
from counterturn.envs.benchmarks.longqa.game import LongQA
from counterturn.envs.benchmarks.research.game import Research
from counterturn.envs.benchmarks.toolbench.game import ToolBench
from counterturn.envs.data.table import read_table


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def laid_out(folder, names):
    for name in names.split():
        write(folder / name, [{"file": name, "n": f"row {n}"} for n in range(20)])
    return folder


def files_in(path, split):
    """Returns the files whose rows are all in a split, and checks that no file has only some of its rows there."""
    tasks = read_tasks(path)
    files = [tasks[task]["file"] for task in tasks.split(split)]
    assert len(files) == 20 * len(set(files))
    return " ".join(dict.fromkeys(files))


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("train.parquet", "test.parquet", ""),
        ("train.jsonl", "validation.jsonl", ""),
        ("train.parquet", "Test.csv", "dev.parquet train.jsonl sample_submission.csv"),
        ("gsm8k_train.csv", "gsm8k_eval.csv", ""),
        ("hotpot_train_v1.1.json", "hotpot_dev_distractor_v1.json", ""),
        (
            "data/train-00000-of-00002-a0b1.parquet data/train-00001-of-00002-c2d3.parquet",
            "data/test-00000-of-00001-e4f5.parquet",
            "data/unsupervised-00000-of-00001.parquet .cache/train.parquet",
        ),
        ("default/partial-train/0000.parquet default/partial-train/0001.parquet", "default/test/0000.parquet", ""),
        ("train/a.jsonl train/b.jsonl", "val/a.jsonl", ""),
        ("split=train/part-0.parquet", "split=test/part-0.parquet", ""),
        ("unit_test/train.parquet", "unit_test/test.parquet", ""),
        ("train/data-00000-of-00001.arrow", "test/data-00000-of-00001.arrow", "train/state.json train/cache-1f.arrow"),
        ("", "data/test-00000-of-00001.parquet", ""),
    ],
)
def test_a_data_sets_own_splits_are_kept(tmp_path, train, test, unused):
    laid_out(tmp_path, f"{train} {test} {unused}")
    assert (files_in(tmp_path, "train"), files_in(tmp_path, "test")) == (train, test)


@pytest.mark.parametrize(
    "names",
    [
        "main/train.parquet main/test.parquet socratic/train.parquet socratic/test.parquet",
        "main/train.parquet socratic/test.parquet",
        "en/0000.parquet fr/0000.parquet",
        "train/en/0.parquet train/fr/0.parquet",
        "data/train_gen-00000-of-00001.parquet data/train_sft-00000-of-00001.parquet",
        "data/easy-00000-of-00001.parquet data/hard-00000-of-00001.parquet",
        "longdep_qa.jsonl shortdep_qa.jsonl",
    ],
)
def test_two_configurations_are_never_merged(tmp_path, names):
    with pytest.raises(InputError, match="several tables or configurations") as error:
        read_tasks(laid_out(tmp_path, names))
    assert names.split()[-1].partition("/")[0] in str(error.value)


def test_a_pattern_chooses_one_configuration(tmp_path):
    laid_out(tmp_path, "train_sft-0.parquet test_sft-0.parquet train_gen-0.parquet test_gen-0.parquet")
    assert files_in(tmp_path / "*_sft-*", "train") == "train_sft-0.parquet"
    assert files_in(tmp_path / "*_sft-*", "test") == "test_sft-0.parquet"


def test_a_file_of_no_split_beside_a_test_split_is_named(tmp_path):
    with pytest.raises(InputError, match=r"other\.parquet, whose name gives no split"):
        read_tasks(laid_out(tmp_path, "other.parquet test.parquet"))


def test_the_splits_of_a_data_sets_card_are_kept(tmp_path):
    laid_out(tmp_path, "a.parquet b.parquet c.parquet")
    card = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: "a.*"}
  - {split: test, path: [b.parquet]}
- config_name: other
  data_files: c.parquet
---
"""
    (tmp_path / "README.md").write_text(card)
    assert (files_in(tmp_path, "train"), files_in(tmp_path, "test")) == ("a.parquet", "b.parquet")
    (tmp_path / "README.md").write_text(card.replace("default", "main"))
    with pytest.raises(InputError, match=r"configurations, such as a\.parquet, c\.parquet"):
        read_tasks(tmp_path)


def test_training_shards_alone_get_the_holdout_of_one_file(tmp_path):
    rows = [{"n": n} for n in range(200)]
    write(tmp_path / "hub/data/train-00000-of-00002.parquet", rows[:100])
    write(tmp_path / "hub/data/train-00001-of-00002.parquet", rows[100:])
    held_out = read_tasks(write(tmp_path / "t.jsonl", rows)).split("test")
    assert 10 < len(held_out) < 30
    assert read_tasks(tmp_path / "hub").split("test") == held_out


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_a_split_column_is_kept_and_a_copy_of_a_test_row_is_not_trained_on(tmp_path, name):
    rows = zip("abcdc", ["train", "dev", "Test", "train", "train"], strict=True)
    path = write(tmp_path / name, [{"city": city, "Split": split} for city, split in rows])
    assert (read_tasks(path).split("train"), read_tasks(path).split("test")) == ([0, 3], [2])
    for table in (read_table(path), read_table(path, ["city"])):
        assert (table.columns, table.splits) == (("city",), ["train", "validation", "test", "train", "train"])


def test_a_shard_that_is_saved_again_or_added_is_read_again(tmp_path):
    write(tmp_path / "data/train-0.jsonl", [{"n": 1}])
    assert list(read_tasks(tmp_path)) == [{"n": 1}]
    write(tmp_path / "data/train-0.jsonl", [{"n": 22}])
    assert list(read_tasks(tmp_path)) == [{"n": 22}]
    write(tmp_path / "data/train-1.jsonl", [{"n": 3}])
    assert list(read_tasks(tmp_path)) == [{"n": 22}, {"n": 3}]


def splits_of(kind):
    return lambda folder: [kind(data=folder).tasks(split) for split in ("train", "test")]


@pytest.mark.parametrize(
    ("splits", "row"),
    [
        (splits_of(Akinator), lambda n: {"age": n}),
        (splits_of(LongQA), lambda n: {"input": "Who?", "context": f"Ann {n}.", "answers": ["Ann"]}),
        (
            splits_of(Research),
            lambda n: {
                "question": f"Who is number {n}?",
                "answer": "Ann",
                "context": {"title": ["Ann"], "sentences": [["Ann cooks."]]},
                "supporting_facts": {"title": ["Ann"], "sent_id": [0]},
            },
        ),
        (
            lambda folder: list(load("frontend", folder, None, 0.1).splits.values()),
            lambda n: {"problem_description": "A page", "ground_truth": f"<p>{n}</p>"},
        ),
    ],
    ids=["akinator", "longqa", "research", "colbench"],
)
def test_a_built_in_environment_keeps_a_folders_splits(tmp_path, splits, row):
    write(tmp_path / "train.parquet", list(map(row, range(31))))
    write(tmp_path / "test.parquet", list(map(row, range(30, 50))))
    assert splits(tmp_path) == [list(range(30)), list(range(31, 51))]


def test_toolbenchs_test_queries_are_not_trained_on(tmp_path):
    queries = [{"query": f"Find {n}.", "api_list": []} for n in range(20)]
    for name, listed in (("instruction/G1_query.json", queries), ("test_instruction/G1_tool.json", queries[15:])):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(json.dumps(listed))
    game = ToolBench(data=tmp_path, url="http://127.0.0.1:1/virtual")
    assert (game.tasks("train"), game.tasks("test")) == (list(range(15)), list(range(15, 20)))


@pytest.mark.parametrize(
    "files",
    [
        {"trainset.csv": "q\na\nb\n", "testset.csv": "q\nc\n"},
        {"TrainData.csv": "q\na\nb\n", "DevData.csv": "q\nc\n"},
        {"all.csv": "q,split\na,train_sft\nb,train_sft\nc,test_sft\n"},
    ],
)
def test_a_splits_name_may_be_part_of_a_longer_one(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    rows = read_tasks(tmp_path)
    assert [[rows[task]["q"] for task in rows.split(split)] for split in ("train", "test")] == [["a", "b"], ["c"]]
