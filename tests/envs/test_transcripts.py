import json

import pytest

from counterturn.envs import InputError
from counterturn.envs.transcripts import read_transcripts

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
        ({"tools": "[]"}, '"tools"'),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, 'Write it as "tool_calls"'),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}, "not valid JSON"),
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
