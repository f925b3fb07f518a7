"""Tests ColBench through the command line."""

import json

import pytest

from support.commands import groups, here, metrics
from support.hostile import EXCESSES, RIGHT, write_tasks
from support.simulators import simulator

ANSWER = f"I WANT TO ANSWER: {RIGHT}"


@pytest.fixture
def play(tmp_path):
    data = write_tasks(tmp_path / "tasks.jsonl", "def double(x): return 0", RIGHT)

    def played(actions, *keys):
        (path := tmp_path / "actions.json").write_text(json.dumps(actions))
        return here("play", "colbench", f"env.data={data}", *keys, "--task", 1, "--actions", path, "--json")

    return played


def test_a_final_answer_alone_loads_no_model(play):
    absent = ["model.path=/no/such/model", "llm.user.model=/no/such/model"]
    won = play([ANSWER], *absent).json()
    assert (won["success"], won["reward"], won["turns"], won["end"]) == (True, 1, 1, "finished")
    lost = play([f"I WANT TO ANSWER:\n{EXCESSES['output'].hostile}\n{RIGHT}"], *absent).json()
    assert (lost["success"], lost["reward"], lost["end"]) == (False, 0, "truncated")


def test_a_question_goes_to_the_recipes_user(play):
    with simulator(lambda request: "Twice as much.") as user:
        episode = play(["How much?", ANSWER], *user.keys_for("user")).json()
    assert episode["reward"] == 1 and episode["messages"][3]["content"].startswith("Twice as much.")
    (request,) = user.requests
    assert RIGHT in request["messages"][0]["content"] and request["messages"][1]["content"] == "How much?"


@pytest.mark.parametrize("key", ["env.data=absent.jsonl", "env.max_turns=0", "env.jail_memory_mb=1"])
def test_a_wrong_key_exits_with_2(play, key):
    result = play([ANSWER], key)
    assert result.code == 2 and "Traceback" not in result.err
    assert any(part in result.err for part in (key.partition("=")[0], "absent.jsonl"))


def test_a_step_trains_against_a_user_behind_a_url(tiny, tmp_path):
    small = [f"model.path={tiny}", "steps=1", "rollout.groups=1", "sampling.max_tokens=8", "eval.every=0"]
    with simulator(lambda request: "Yes.") as user:
        result = here("train", "colbench", *small, *user.keys_for("user"), "--out", tmp_path, "--debug", "--json")
    assert result.code == 0, result.err
    (line,) = metrics(tmp_path)
    assert (line["failed_episodes"], line["turns"], line["reward"]) == (0, 3, 0) and user.requests
    assert [episode.end for group in groups(tmp_path) for episode in group.episodes] == ["finished"] * 4
