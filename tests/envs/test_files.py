import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.envs.store import read_episodes, write_episodes
from counterturn.envs.table import Table, read_table
from counterturn.envs.transcripts import read_transcripts

CLEAN = Table(("city", "age"), [("São Paulo, SP", "40"), ("Oslo", "")])
HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'city,age\n"São Paulo, SP",40\nOslo,\n'),
        ("T.CSV", '\ufeffcity,age\r\n"São Paulo, SP",40\r\n,\r\n\r\nOslo,'),
        ("t.csv", "city;age\nSão Paulo, SP;40\nOslo;\n"),
        ("t.csv", '\n city , age,,\n"São\nPaulo, SP", 40 ,,\nOslo,,,\n'),
        ("t.csv", ',city,age\n0,"São Paulo, SP",40\n1,Oslo,\n'),
        ("t.tsv", "city\tage\nSão Paulo, SP\t40\nOslo\t\n"),
        ("t.jsonl", '{"city": "São Paulo, SP", "age": 40.0}\n\n{"city": "Oslo"}\n'),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, content):
    assert read_table(saved(tmp_path, name, content)) == CLEAN


def test_parquet_and_a_choice_of_columns(tmp_path):
    pq.write_table(
        pa.table({"age": [40, None], "id": [1, 2], "city": ["São Paulo, SP", "Oslo"]}), tmp_path / "t.parquet"
    )
    assert read_table(tmp_path / "t.parquet", ["City", " AGE"]) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "People\ncity,age\nOslo,4\n", "no title above it"),
        ("t.csv", "People,,\ncity,age,sex\nOslo,4,f\n", "no title above it"),
        ("t.csv", "People\ncity;age\nOslo;4\n", "no title above it"),
        ("t.csv", "city,age\nOslo\n", "line 2 has 1 cells"),
        ("t.csv", 'city,age\n"Oslo,4\nLima,5\n', "not valid CSV"),
        ("t.csv", "age,Age\n1,2\n", "more than one column named"),
        ("t.csv", "city\nSão\n".encode("latin-1"), "not UTF-8"),
        ("t.jsonl", '{"a": 1}\n{"a": \n', "line 2 is not valid JSON"),
        ("t.jsonl", "[" * 100_000, "nested deeper"),
        ("t.parquet", "city,age", "as Parquet"),
        ("t.xlsx", "", "not a table"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_table_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_table(saved(tmp_path, name, content))


def test_a_transcript_is_cut_into_turns(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 3}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "a", "tool_call_id": "1"},
        {"role": "user", "content": "b\u2028c"},
        {"role": "assistant", "content": "Done"},
    ]
    line = json.dumps({"group": 7, "reward": 1, "messages": messages, "tools": [{"name": "look"}]}, ensure_ascii=False)
    (transcript,) = read_transcripts(saved(tmp_path, "t.jsonl", f"\ufeff{line}\r\n\r\n"), scored=True)
    first, second = transcript.episode.turns
    assert transcript.episode.prompt == HELLO[:1]
    assert first.message["tool_calls"][0]["function"]["arguments"] == {"at": 3}
    assert (first.observation, second.observation) == (messages[2:4], [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": None}, '"group"'),
        ({"reward": "1"}, '"reward"'),
        ({"reward": float("nan")}, '"reward"'),
        ({"messages": "Hi"}, '"messages"'),
        ({"messages": HELLO[:1]}, "no assistant message"),
        ({"messages": HELLO[1:]}, "starts with an assistant"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, "message 1 has the \"role\" 'human'"),
        ({"messages": [{"role": "user"}]}, '"content"'),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "half a Unicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
    ],
    ids=ascii,
)
def test_a_broken_transcript_line_is_named(tmp_path, change, message):
    good = {"group": "a", "reward": 1, "messages": HELLO}
    path = saved(tmp_path, "t.jsonl", f"{json.dumps(good)}\n{json.dumps(good | change)}\n")
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read_transcripts(path, scored=True)


def test_a_group_survives_msgpack_and_parquet(tmp_path):
    turn = Turn(message=HELLO[1], observation=HELLO[:1], suffix=[1, 2], action=[3], logprobs=[-0.5], info={"bits": 1.5})
    turn.images, turn.replies, turn.last_version = ["ab12"], HELLO[1:], 2
    played = Episode(prompt=HELLO[:1], turns=[turn], reward=0.1, metrics={"m": [1.0]}, origin={"turn": 0})
    failed = Episode(prompt=[], turns=[turn], end="failed", cause="Boom")
    group = Group(episodes=[played, failed], id=3, task=4, seed=2**63 - 1)
    credits = [[{"advantage": -1.25, "parts": {"gain": 0.3}}], []]
    assert Group.unpack(group.pack()) == group
    write_episodes(tmp_path / "e.parquet", 1, [(group, credits)])
    assert list(read_episodes(tmp_path / "e.parquet")) == [(group, credits)]
