"""Tests the question sets as they are distributed, and ICA on HotpotQA."""

import base64
import csv
import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import DATA

from counterturn.envs.core.errors import InputError

from support.research import act, playing, seen, write_questions
from support.research_searcher import dealt_out, gold_counts, play_groups, share

SERVICE = {"search": "serper", "search_url": "http://127.0.0.1:9/"}
"""These keys name a search service that is never asked."""


def sample(name):
    path = DATA / name
    if not path.exists():
        pytest.skip(f"The real questions are not at {path}")
    return path


def hotpot_records():
    return [json.loads(line) for line in (sample("hotpotqa") / "distractor_70.jsonl").read_text().splitlines()]


def first(folder, data, **keys):
    with playing(folder, data=data, **keys) as environment:
        return (
            environment.reset(0, 0).messages[1]["content"],
            environment.gold_answer(),
            environment.tasks("train"),
            environment.tasks("test"),
        )


def write_csv(path, *rows):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(rows)
    return path


def sealed(text, key):
    return base64.b64encode(bytes(byte ^ key[at % len(key)] for at, byte in enumerate(text.encode()))).decode()


@pytest.mark.parametrize("name", ["BrowseComp", "Xbench-DS"])
def test_an_encrypted_set_is_read_held_out_and_warned_of(tmp_path, caplog, name):
    canary, question = "canary GUID 12, ab", "Which city is 秘鲁's capital?\nIt lies on the coast, by a river."
    key = hashlib.sha256(canary.encode()).digest() if name == "BrowseComp" else canary.encode()
    row = {"problem" if name == "BrowseComp" else "prompt": sealed(question, key), "answer": sealed("利马", key)}
    path = write_csv(tmp_path / "set.csv", ["id", *row, "canary"], [1, *row.values(), canary])
    assert first(tmp_path, path, **SERVICE) == (f"Question: {question}", "Answer: 利马", [], [0])
    assert [name in message and "stay off the web" in message for message in caplog.messages] == [True]
    with playing(tmp_path, data=path, holdout=0, **SERVICE) as environment:
        assert environment.tasks("train") == [0] and act(environment, "Answer: 利马").info["canary"] == canary
    plain = write_csv(tmp_path / "plain.csv", [*row, "canary"], [question, "Lima", canary])
    with pytest.raises(InputError, match="question 1 cannot be decrypted"):
        first(tmp_path, plain, **SERVICE)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_gaia_is_read_from_its_folder_without_the_questions_about_files(tmp_path, suffix):
    (folder := tmp_path / "validation").mkdir()
    write_csv(folder / "attached.csv", ["a"], [1])
    records = [
        {"task_id": "a", "Question": "How many?\n1\n2", "Level": 1, "Final answer": "17", "file_name": ""},
        {"task_id": "b", "Question": "Sum the sheet.", "Level": 2, "Final answer": "1", "file_name": "attached.csv"},
    ]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), folder / "metadata.parquet")
    else:
        write_questions(folder, *records).rename(folder / "metadata.jsonl")
    assert first(tmp_path, folder, holdout=1, **SERVICE) == ("Question: How many?\n1\n2", "Answer: 17", [], [0])


def test_seal_is_all_held_out(tmp_path):
    question, answer, train, test = first(tmp_path, sample("seal0"), **SERVICE)
    assert "Grammys" in question and (answer, train, test) == ("Answer: Serban Ghenea", [], list(range(15)))


def test_hotpot_is_the_same_in_the_hubs_form_and_the_authors(tmp_path):
    records = hotpot_records()
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "hub.parquet")
    paired = [
        record | {key: list(zip(*record[key].values(), strict=True)) for key in ("context", "supporting_facts")}
        for record in records
    ]
    (tmp_path / "authors.json").write_text(json.dumps(paired))
    plays = []
    for data in (sample("hotpotqa"), tmp_path / "hub.parquet", tmp_path / "authors.json"):
        with playing(tmp_path, data=data) as environment:
            plays.append(steps := [])
            for task in range(70):
                environment.reset(task, 0)
                said = []
                while not (step := act(environment, action := environment.demonstrate(said, 0))).done:
                    said.append({"role": "assistant", "content": action})
                    steps.append(seen(step))
                assert step.success and step.metrics["gold_read"] == 1 and len(step.info["support"]) == 2
    assert plays[0] == plays[1] == plays[2]
    assert plays[0][1].startswith("Page: VIVA Media (http://site.test/VIVA_Media.html)\nVIVA Media\nVIVA Media GmbH")


def test_the_holdout_follows_the_question_and_not_its_place(tmp_path):
    records = [{"question": f"What is {number} + 1?", "answer": number + 1} for number in range(100)]
    held = first(tmp_path, write_questions(tmp_path, *records), **SERVICE)[3]
    twice = write_questions(tmp_path, *records[::-1], *records).rename(tmp_path / "twice.jsonl")
    assert 3 < len(held) < 20
    assert first(tmp_path, twice, **SERVICE)[3] == sorted([99 - task for task in held] + [100 + task for task in held])


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"query": "a", "answer": "b"}, "needs the columns question and answer"),
        ({"question": "a", "answer": None}, "question 1 has no answer"),
        ({"Question": "a", "Final answer": "?"}, "validation set"),
        ({"question": "a", "answer": "b", "context": [1], "supporting_facts": []}, "not in HotpotQA's form"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, record, words):
    with pytest.raises(InputError, match=words):
        first(tmp_path, write_questions(tmp_path, record), **SERVICE)


@pytest.mark.slow
def test_ica_keeps_gold_paragraphs_twice_as_often_as_they_are_acquired(tmp_path):
    """Pools five seeds, since one alone gives 1.7 to 2.3. With outcomes assigned at random, the effect is gone."""
    records = hotpot_records()
    with playing(tmp_path, data=sample("hotpotqa"), budget=10) as environment:
        groups = [group for seed in range(5) for group in play_groups(environment, records, seed)]
    real, dealt = gold_counts(groups), gold_counts(dealt_out(groups))
    for tools in (["search", "read"], ["read"], ["search"]):
        print(f"{tools}: acquired {share(real, 'acquired', tools):.2%}, kept {share(real, 'kept', tools):.2%}")
    print(f"with outcomes dealt out: kept {share(dealt, 'kept'):.2%}")
    assert share(real, "kept") >= 2 * share(real, "acquired")
    assert share(real, "kept", ["read"]) >= 2 * share(real, "acquired", ["read"])
    assert share(dealt, "kept") < share(dealt, "acquired")
