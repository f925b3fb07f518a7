import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterturn.envs import InputError, read_tasks
from counterturn.envs.data.transcripts import is_trained, read_transcripts

HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def saved(folder, text):
    (folder / "t.jsonl").write_bytes(text.encode())
    return folder / "t.jsonl"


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
    (transcript,) = read_transcripts(saved(tmp_path, f"\ufeff{line}\r\n\r\n"), scored=True)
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
        ({"tools": "look"}, '"tools"'),
        ({"messages": [{"role": "assistant", "function_call": {"arguments": {}}}]}, 'needs a "function"'),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}, "not valid JSON"),
        ({"messages": "Hi"}, '"messages"'),
        ({"messages": HELLO[:1]}, "no assistant message"),
        ({"messages": HELLO[1:]}, "no assistant message that follows"),
        ({"messages": [{"role": "critic", "content": "Hi"}]}, "message 1 has the \"role\" 'critic'"),
        ({"messages": [HELLO[0], HELLO[1] | {"weight": 0.5}]}, 'message 2 has the "weight" 0.5'),
        ({"messages": [{"role": "user"}]}, '"content"'),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "half a Unicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
    ],
    ids=ascii,
)
def test_a_broken_transcript_line_is_named(tmp_path, change, message):
    good = {"group": "a", "reward": 1, "messages": HELLO}
    path = saved(tmp_path, f"{json.dumps(good)}\n{json.dumps(good | change)}\n")
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read_transcripts(path, scored=True)


CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": 3}}}
CLEAN = {
    "group": "q1",
    "reward": 1.0,
    "messages": [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
    ],
}
EXPORTED = {
    "Group ": " q1",
    "REWARD": 1,
    "tools": None,
    "Messages": [
        {"Role": "Developer", "Content": "Help.", "tool_calls": None},
        {"role": " USER", "content": [{"type": "input_text", "text": "H"}, "i"], "tool_calls": []},
        {"role": "assistant", "content": None, "toolCalls": [{"id": "1", "name": "look", "arguments": '{"at": 3}'}]},
    ],
}


@pytest.mark.parametrize(
    "text",
    [f'{{}}\n{{"group": ""}}\n{json.dumps(CLEAN)}', json.dumps([CLEAN], indent=2), json.dumps(EXPORTED)],
    ids=["empty rows", "a list", "exported"],
)
def test_a_transcript_as_people_save_it(tmp_path, text):
    (transcript,) = read_transcripts(saved(tmp_path, text), scored=True)
    assert (transcript.group, transcript.episode.reward, transcript.episode.messages()) == tuple(CLEAN.values())


def episodes_of(folder, *records):
    path = saved(folder, "\n".join(map(json.dumps, records)))
    return [transcript.episode for transcript in read_transcripts(path, scored=False)]


def calling(name, arguments, schema):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object", **schema}}}]
    return {"messages": [HELLO[0], {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": tools}


CALLS = [
    calling("stock", {"part": "bolt", "n": 2}, {"properties": {"part": {"type": "string"}, "n": {"type": "integer"}}}),
    calling(
        "stock", {"n": 3}, {"properties": {"part": {"type": "string", "default": "nut"}, "n": {"type": "integer"}}}
    ),
    calling("weigh", {"n": 0.5, "to": {"unit": "g"}}, {"properties": {"n": {"type": "number"}}}),
    calling("ship", {"to": {"city": "Oslo"}, "by": None}, {"properties": {"by": {"title": "By"}}, "required": ["by"]}),
]


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_transcripts_that_arrow_has_padded_are_read_as_they_were_written(tmp_path, name):
    table = pa.Table.from_pylist(CALLS)
    pq.write_table(table, tmp_path / "t.parquet")
    saved(tmp_path, "\n".join(map(json.dumps, table.to_pylist())))
    episodes = [transcript.episode for transcript in read_transcripts(tmp_path / name, scored=False)]
    found = [{"messages": episode.messages(), "tools": episode.tools} for episode in episodes]
    assert json.dumps(found, sort_keys=True) == json.dumps(CALLS, sort_keys=True)


def test_a_null_that_was_written_stays(tmp_path):
    written = calling("ship", {"by": None}, {"properties": {"by": {"type": ["string", "null"], "default": None}}})
    (episode,) = episodes_of(tmp_path, written)
    assert {"messages": episode.messages(), "tools": episode.tools} == written


@pytest.mark.parametrize(
    "change",
    [
        {"reasoning_content": "Hm."},
        {"reasoning": "Hm.", "reasoning_content": None},
        {"Thinking": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": "Hm.", "text": None}, {"type": "text", "text": "Hello"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Hello"]},
    ],
    ids=ascii,
)
def test_reasoning_under_any_usual_name_becomes_reasoning_content(tmp_path, change):
    (episode,) = episodes_of(tmp_path, {"messages": [HELLO[0], HELLO[1] | change]})
    assert episode.turns[0].message == HELLO[1] | {"reasoning_content": "Hm."}


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}], ids=ascii)
def test_a_reply_that_is_marked_is_not_trained(tmp_path, mark):
    marked = [HELLO[0], HELLO[1] | mark]
    (episode,) = episodes_of(
        tmp_path, {"messages": marked}, {"messages": [*marked, HELLO[0], HELLO[1] | {"weight": 1}]}
    )
    assert list(map(is_trained, episode.turns)) == [False, True]
    with pytest.raises(InputError, match="nothing to learn"):
        episodes_of(tmp_path, {"messages": marked})


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello", "weight": None}]},
        {"conversation": HELLO},
        {"messages": json.dumps(HELLO), "prompt": "Other"},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": HELLO[:1], "completion": HELLO[1:]},
        {"prompt": HELLO[:1], "extra_info": {"answer": "Hello", "split": "train"}},
        {"question": "Hi", "answer": "Hello"},
        {"instruction": "Hi", "input": "", "output": "Hello"},
    ],
    ids=lambda record: " ".join(record),
)
def test_the_layouts_of_sharegpt_trl_verl_and_alpaca_are_read(tmp_path, record):
    (episode,) = episodes_of(tmp_path, record)
    assert (episode.prompt, [turn.message for turn in episode.turns]) == (HELLO[:1], HELLO[1:])


def test_sharegpt_with_tools_is_read(tmp_path):
    said = {
        "human": "Hi",
        "function_call": '{"name": "look", "arguments": {"at": null}}',
        "observation": "a",
        "gpt": "b",
    }
    conversation = [{"from": role, "value": text} for role, text in said.items()]
    (episode,) = episodes_of(
        tmp_path, {"conversations": conversation, "system": "Help.", "tools": '[{"name": "look"}]'}
    )
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": None}}}
    assert episode.tools == [{"name": "look"}]
    assert episode.messages() == [
        {"role": "system", "content": "Help."},
        HELLO[0],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "a"},
        {"role": "assistant", "content": "b"},
    ]


def test_only_the_completion_is_trained(tmp_path):
    (episode,) = episodes_of(tmp_path, {"prompt": [*HELLO, HELLO[0]], "completion": HELLO[1:]})
    assert list(map(is_trained, episode.turns)) == [False, True]


def test_a_greeting_that_opens_a_transcript_is_its_prompt(tmp_path):
    (episode,) = episodes_of(tmp_path, {"messages": [HELLO[1], *HELLO]})
    assert (episode.prompt, len(episode.turns)) == (HELLO[::-1], 1)


def test_a_folders_held_out_transcripts_are_not_learned(tmp_path):
    for split in ("train", "test", "validation"):
        pq.write_table(pa.table({"prompt": [split], "completion": ["Hello"]}), tmp_path / f"{split}.parquet")
    assert [transcript.episode.prompt[0]["content"] for transcript in read_transcripts(tmp_path, scored=False)] == [
        "train"
    ]
    (tmp_path / "train.parquet").unlink()
    with pytest.raises(InputError, match="a test split and no train split"):
        read_transcripts(tmp_path, scored=False)


def test_arguments_of_arrows_json_type_keep_their_nulls(tmp_path):
    call = pa.struct({"name": pa.string(), "arguments": pa.json_()})
    kind = pa.list_(pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": pa.list_(call)}))
    plain = pa.array([[HELLO[0], HELLO[1] | {"tool_calls": [{"name": "look", "arguments": '{"at": null}'}]}]])
    pq.write_table(pa.table({"messages": plain.cast(kind)}), tmp_path / "t.parquet")
    assert read_tasks(tmp_path / "t.parquet")[0]["messages"][1]["tool_calls"][0]["arguments"] == {"at": None}
    (transcript,) = read_transcripts(tmp_path / "t.parquet", scored=False)
    assert transcript.episode.turns[0].message["tool_calls"][0]["function"]["arguments"] == {"at": None}


def test_a_reward_in_csv_is_a_number(tmp_path):
    (path := tmp_path / "scored.csv").write_text("Group,Prompt,Completion,Reward\na,Tea?,Yes.,0.5\n")
    assert [transcript.episode.reward for transcript in read_transcripts(path, scored=True)] == [0.5]
