"""Tests the UserGym adapter against stand-ins for the upstream packages."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from counterturn.envs.benchmarks.usergym.actions import TOOL, read_move
from counterturn.envs.benchmarks.usergym.adapter import UserGym
from counterturn.envs.core.errors import HelperError, InputError

from support.commands import here, metrics
from support.simulators import simulator
from support.usergym import ENTITIES, FUNCTIONS, TelepathyEnv, begun, install_stand_ins, say, write_lines

AGREEABLE = json.dumps({"response": "Yes", "judgment": "Yes", "feedback": "Well done."})


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, tmp_path):
    install_stand_ins(monkeypatch, tmp_path)


def calling(*arguments, name=TOOL):
    functions = [
        {"name": name, "arguments": value if isinstance(value, str) else json.dumps(value)} for value in arguments
    ]
    calls = [{"id": f"call_{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize(
    ("text", "move"),
    [
        ("[action] Is it red?", ("action", "Is it red?")),
        ("I will try [Answer] 12", ("answer", "12")),
        ("It is too soon to [answer].\n[action] Is it red?\nOr blue?", ("action", "Is it red?\nOr blue?")),
        ("[action] Is it red?\n[answer] A rose", ("action", "Is it red?")),
        ("<think>\n[answer] 3</think>[search] test", ("search", "test")),
        ("<think>\n[answer] 3", None),
        ("Is it red?", None),
    ],
)
def test_a_move_is_read_from_text(text, move):
    assert read_move({"content": text}) == move


def test_a_move_may_be_a_tool_call_and_each_call_gets_a_result():
    environment, start, prompts = begun(lambda _: AGREEABLE, gym="telepathy", tool_calls=True)
    assert start.tools[0]["function"]["parameters"]["properties"]["choice"]["enum"] == ["action", "answer", "finish"]
    question, guess = {"choice": "action", "content": "[action] Red \ud83d?"}, {"choice": "answer", "content": 7}
    first, second = environment.step(calling(question, guess)).observation
    assert first == {"role": "tool", "tool_call_id": "call_0", "content": "Yes"}
    assert second["tool_call_id"] == "call_1" and "first call" in second["content"]
    assert environment.step(calling(guess)).success
    assert prompts == ["Question: Red \ufffd?", "Guess: 7"]


@pytest.mark.parametrize(
    "action",
    [
        *({"content": text} for text in (None, "", "A quince", "[answer]", "[answer] :", "[search] fruit")),
        {"content": "[answer] " + "quince " * 2000},
        calling({"choice": "answer", "content": ":"}),
        calling({"choice": "answer", "content": "A quince"}, name="other"),
        *(
            calling(arguments)
            for arguments in ({"choice": ["answer"]}, {"choice": "answer"}, {}, "[1]", "{", "[" * 10**5)
        ),
    ],
)
def test_an_empty_or_malformed_move_is_answered_and_reaches_no_judge(action):
    environment, _, prompts = begun(lambda _: AGREEABLE, gym="telepathy", max_steps=2)
    first, last = environment.step(action), environment.step(action)
    assert first.observation[0]["content"].startswith("That ") and first.metrics == {"malformed": 1}
    assert (first.done, last.done, last.success) == (False, True, False)
    assert (first.reward, last.reward, prompts) == (0, 0, [])


def test_nothing_that_the_policy_sees_holds_the_answer():
    talkative = json.dumps({"response": "It is Quince3.", "judgment": "No", "feedback": "No, it is Quince3."})
    environment, start, _ = begun(lambda _: talkative, task=3, gym="telepathy")
    steps = [say(environment, text) for text in ("[action] What is it?", "[answer] A pear", "[finish]")]
    assert [[message["content"] for message in step.observation] for step in steps] == [
        ["Maybe"],
        ["That is not it."],
        [],
    ]
    assert "Quince" not in repr((start, steps))
    assert steps[-1].done and not any(step.reward or step.success for step in steps)


@pytest.mark.parametrize("reply", ["", "Yes", "[1]", '{"feedback": "Right"}', '{"judgment": "Perhaps"}'])
def test_an_unusable_reply_is_asked_for_again_and_then_raises(reply):
    replies = iter([reply, '<think>{}</think>So:\n```\n{"judgment": "yes", "sure": true}\n```'])
    environment, _, _ = begun(lambda _: next(replies), gym="telepathy")
    assert say(environment, "[answer] A quince").reward == 1
    environment, _, prompts = begun(lambda _: reply, gym="telepathy")
    with pytest.raises(HelperError, match="could not be read"):
        say(environment, "[answer] A quince")
    assert len(prompts) == 3


def test_a_fault_that_the_gym_itself_swallowed_raises(monkeypatch):
    monkeypatch.setattr(TelepathyEnv, "consult", lambda *_: {})
    with pytest.raises(HelperError, match="could not use"):
        say(begun(gym="telepathy")[0], "[answer] A quince")


def test_episodes_on_threads_each_reach_their_own_helper():
    def prompts_of(task):
        environment, _, prompts = begun(lambda _: AGREEABLE, task=task, gym="telepathy")
        for _ in range(10):
            say(environment, f"[action] {task}?")
        return prompts

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(prompts_of, range(16))) == [[f"Question: {task}?"] * 10 for task in range(16)]


def test_the_holdout_of_a_file_goes_by_identity(tmp_path):
    def held_out(records, name):
        environment = UserGym(gym="telepathy", data=write_lines(tmp_path / name, records), holdout=0.3)
        assert sorted([*environment.tasks("train"), *environment.tasks("test")]) == list(range(len(records)))
        return {records[task]["title"].lower() for task in environment.tasks("test")}

    shouted = [entity | {"title": entity["title"].upper()} for entity in reversed(ENTITIES)]
    titles = held_out(ENTITIES, "one.jsonl")
    assert 0 < len(titles) < len(ENTITIES) and held_out(shouted + ENTITIES, "two.jsonl") == titles


def test_a_task_that_repeats_one_of_the_official_test_tasks_is_not_trained_on(tmp_path):
    train, test = (UserGym().tasks(split) for split in ("train", "test"))
    assert (len(train), len(test)) == (460, 20)
    repeated = [FUNCTIONS[test[0] if task == train[0] else task] for task in range(len(FUNCTIONS))]
    (tmp_path / "functiongym" / "data" / "functions.json").write_text(json.dumps(repeated))
    assert UserGym().tasks("train") == train[1:]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["env.gym=turtel"], "Did you mean turtle?"),
        (["env.max_steps=0"], "env.max_steps"),
        (["env.holdout=2"], "env.holdout"),
        (["env.gym=turtle", "env.settings.threshold=1"], "Did you mean success_threshold?"),
        (["env.gym=turtle", "env.settings.success_threshold=2"], "between 0 and 1"),
        (["env.gym=search"], "env.documents=FILE or env.search_url=URL"),
        (["env.search_url=http://127.0.0.1:9"], "env.gym=search"),
        (["env.gym=telepathy"], "llm.user"),
        (["env.data=gone.json"], "gone.json"),
    ],
)
def test_a_wrong_key_is_named(keys, words):
    result = here("check", "usergym", *keys)
    assert result.code == 2 and words in result.err


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "has no tasks"),
        ("text", "must hold a list of tasks"),
        ([FUNCTIONS[0], {"rule": "a"}], "task 1 has no usable 'test_case'"),
        ({"f": FUNCTIONS[0] | {"test_case": [1]}}, "four numbers"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, data, words):
    (path := tmp_path / "tasks.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=words):
        UserGym(data=path)


def test_a_missing_package_or_its_missing_data_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "taugym", None)
    with pytest.raises(InputError, match="pip install -e UserRL/gyms/TauGym -e tau-bench"):
        UserGym(gym="tau")
    (tmp_path / "functiongym" / "data" / "functions.json").unlink()
    with pytest.raises(InputError, match=r"pip install -e, or give tasks with env\.data"):
        UserGym()


def test_the_recipe_is_played_with_no_helper_llm(tmp_path):
    (actions := tmp_path / "actions.json").write_text(json.dumps(["[answer] 1", "[answer] 15"]))
    played = here("play", "usergym", "--task", 5, "--actions", actions, "--json").json()
    assert (played["success"], played["reward"], played["turns"], played["end"]) == (True, 1, 2, "finished")


def test_a_gym_is_played_through_the_gateway(tmp_path):
    (actions := tmp_path / "actions.json").write_text(json.dumps(["[action] Is it sour?", "[answer] A quince"]))
    with simulator(lambda _: AGREEABLE) as server:
        keys = ["env.gym=telepathy", *server.keys_for("user")]
        played = here("play", "usergym", *keys, "--task", 0, "--actions", actions, "--json").json()
    assert (played["success"], played["reward"], len(server.requests)) == (True, 1, 2)


def test_the_recipe_trains(tiny, tmp_path):
    small = ["steps=1", "rollout.groups=2", "rollout.group_size=2", "sampling.max_tokens=4", "env.max_steps=2"]
    result = here(
        "train", "usergym", f"model.path={tiny}", *small, "eval.every=0", "--out", tmp_path / "run", "--debug"
    )
    assert result.code == 0, result.err
    (line,) = metrics(tmp_path / "run")
    assert (line["turns"], line["reward"], line["failed_episodes"], line["env_malformed"]) == (2, 0, 0, 1)
