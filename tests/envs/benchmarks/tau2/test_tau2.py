"""Tests the parts of the τ²-bench adapter that need no upstream package."""

import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.envs import HelperLLM, InputError, Start
from counterturn.envs.benchmarks.tau2 import adapter, package
from counterturn.envs.benchmarks.tau2.actions import POWER, read_action
from counterturn.envs.benchmarks.tau2.adapter import Tau2
from counterturn.envs.benchmarks.tau2.replies import ask_judge, ask_user
from counterturn.envs.core.errors import HelperError
from counterturn.envs.core.llm import READINGS, LLMChannel
from counterturn.envs.toolkit.calls import MALFORMED, Action, Call

from support.learning import assistant, user
from support.tau2_scripts import call_text, calling, gateway

JUDGED = {"nl_assertions": ["It was polite."], "reward_basis": ["DB", "NL_ASSERTION"]}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Writes a data folder, for a package that is found and never imported."""
    monkeypatch.setattr(package, "source", lambda: tmp_path / "src" / "tau2")
    monkeypatch.delenv("TAU2_DATA_DIR", raising=False)

    def write(tasks, splits=None, domain="retail"):
        (folder := tmp_path / "data" / "tau2" / "domains" / domain).mkdir(parents=True)
        (folder.parents[1] / "user_simulator").mkdir(exist_ok=True)
        (folder / "tasks.json").write_text(tasks if isinstance(tasks, str) else json.dumps(tasks))
        if splits is not None:
            (folder / "split_tasks.json").write_text(json.dumps(splits))
        return tmp_path / "data"

    return write


def numbered(count):
    return [{"id": f"t{number}"} for number in range(count)]


@pytest.mark.parametrize("namesake", [False, True])
def test_a_missing_package_or_its_namesake_gives_the_install_command(tmp_path, monkeypatch, namesake):
    if namesake:
        (tmp_path / "tau2").mkdir()
        (tmp_path / "tau2" / "__init__.py").write_text("raise SystemExit")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=r"git clone .*sierra-research/tau2-bench.*env\.python"):
        Tau2()


def test_the_splits_are_the_official_ones_and_tasks_outside_them_are_left_out(data):
    data(numbered(6), {"train": ["t4", "t1"], "test": ["t2"], "base": ["t1", "t2", "t4"], "full": ["t0", "t5"]})
    environment = Tau2()
    assert (environment.task_count(), environment.tasks("train"), environment.tasks("test")) == (3, [0, 2], [1])


def test_without_splits_a_fifth_is_held_out_whatever_the_order(data):
    folder = data(numbered(10))
    data(numbered(10)[::-1], domain="mock")
    forward, backward = Tau2(data=folder), Tau2(data=folder, domain="mock")
    assert len(forward.tasks("test")) == 2
    assert sorted([*forward.tasks("test"), *forward.tasks("train")]) == list(range(10))
    assert {9 - task for task in backward.tasks("test")} == set(forward.tasks("test"))


@pytest.mark.parametrize(
    ("criteria", "roles"),
    [
        (JUDGED, ("user", "judge")),
        (JUDGED | {"reward_basis": ["DB"]}, ("user",)),
        (JUDGED | {"nl_assertions": []}, ("user",)),
        (None, ("user",)),
    ],
)
def test_a_judge_is_needed_only_where_assertions_count(data, criteria, roles):
    assert Tau2(data=data([{"id": "a", "evaluation_criteria": criteria}])).helper_roles() == roles


def test_telecom_is_never_played_again(data):
    folder = data(numbered(2))
    data(numbered(2), domain="telecom")
    safe = [Tau2(data=folder, domain=domain).replay_safe for domain in ("retail", "telecom", "telecom-workflow")]
    assert safe == [True, False, False]


@pytest.mark.parametrize(
    ("tasks", "splits", "keys", "words"),
    [
        (numbered(1), None, {"domain": "retale"}, "Did you mean retail"),
        (numbered(1), None, {"domain": "airline"}, "Set env.data"),
        (numbered(1), None, {"task_file": "other.json"}, "Cannot read"),
        (numbered(1), None, {"max_errors": 0}, "env.max_errors"),
        (numbered(1), None, {"max_steps": 1}, "env.max_steps"),
        (numbered(1), ["t0"], {}, "lists of task ids"),
        ([{"name": "a"}], None, {}, "list of tasks"),
        ("[{", None, {}, "not valid JSON"),
    ],
)
def test_a_bad_key_or_file_is_refused(data, tasks, splits, keys, words):
    with pytest.raises(InputError, match=words):
        Tau2(data=data(tasks, splits), **keys)


def test_a_process_has_one_data_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(package, "_loaded", {tmp_path / "one": SimpleNamespace()})
    with pytest.raises(InputError, match=r"set env\.python"):
        package.load(tmp_path / "other")


def test_the_package_has_no_llm_outside_an_episode():
    with package.answered_by(lambda messages: messages[::-1]):
        assert package._CLIENT.generate(model="gpt-4.1", messages=[1, 2], tools=None) == [2, 1]
    with pytest.raises(LookupError):
        package._CLIENT.generate(model="gpt-4.1", messages=[])


@pytest.mark.parametrize(
    ("end", "score", "expected"),
    [
        (None, 1.0, (0, False, False, False)),
        ("user_stop", 1.0, (1, True, True, False)),
        ("user_stop", 0.0, (0, True, False, False)),
        ("too_many_errors", 0.0, (0, True, False, True)),
    ],
)
def test_only_the_end_is_scored_and_a_limit_truncates(data, monkeypatch, end, score, expected):
    conversation = SimpleNamespace(
        start=lambda: Start([user("Hi.")]),
        act=lambda action: [user(action.text)],
        score=lambda: score,
        end=end,
        errors=0,
    )
    monkeypatch.setattr(package, "load", lambda _: None)
    monkeypatch.setattr(adapter, "Conversation", lambda *_, **__: conversation)
    environment = Tau2(data=data(numbered(1)))
    environment.reset(0, 0)
    step = environment.step(assistant("<think>Hm.</think> Yes."))
    assert (step.reward, step.done, step.success, step.truncated) == expected
    assert step.observation == [user("Yes.")]


def test_calls_come_from_the_message_and_from_its_text_but_not_from_its_reasoning():
    text = f"<think>{call_text('no', {})}</think>One {call_text('b', {'x': [1]})}moment."
    action = read_action(calling("a", {"y": "z"}) | {"content": text}, 3)
    assert action == Action("One moment.", [Call("c", "a", {"y": "z"}), Call("call_3_1", "b", {"x": [1]})])


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "a"}',
        *(f"<tool_call>{body}</tool_call>" for body in ("", "[1]", "null", '"a"', '{"name": 3}', "[" * 10**4)),
        *(call_text("a", arguments) for arguments in (1, "{", {"x": float("nan")}, {"x": "\ud800"}, {"\ud800": 1})),
        call_text("a", {"x": json.loads("[" * 200 + "]" * 200)}),
    ],
    ids=lambda text: text[:60],
)
def test_a_malformed_call_is_refused_and_is_not_speech(text):
    assert read_action(assistant(text), 0) == Action("", [Call("call_0_0", refusal=MALFORMED)])


def test_the_calculator_gets_no_powers():
    powers, products = (read_action(calling("calculate", {"expression": text}), 0) for text in ("9**9**9", "9*9"))
    assert (powers.calls, products.calls) == (
        [Call("c", refusal=POWER)],
        [Call("c", "calculate", {"expression": "9*9"})],
    )


PIECES = ["<tool_call>", "</tool_call>", "<think>", "</think>", '{"name": "a", "arguments": ', '{"x": ', "}", "1e999"]


@given(st.lists(st.sampled_from([*PIECES, "\ud800", '"\\ud800"', "9" * 5000, "word"]), max_size=10))
def test_whatever_a_policy_writes_is_read_as_data_that_can_be_stored(pieces):
    action = read_action(assistant("".join(pieces)), 0)
    assert json.dumps([action.text, *map(vars, action.calls)], ensure_ascii=False, allow_nan=False).encode()
    assert all(call.name or call.refusal for call in action.calls)


def ask(function, replies, argument):
    """Returns the function's result, and the requests that it made."""
    requests, replies = [], iter(replies)
    with gateway(lambda _, request: requests.append(request) or next(replies)) as url:
        return function(HelperLLM(LLMChannel(url, ["role"]), "role"), [user("Hi.")], argument), requests


def test_the_user_gets_its_tools_and_keeps_its_reasoning_and_no_proxy_sees_it(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.delenv("no_proxy", raising=False)
    tools = [{"type": "function", "function": {"name": "reboot"}}]
    reply, (request,) = ask(ask_user, [calling("reboot", {}) | {"content": "<think>My secret.</think>"}], tools)
    assert (reply, request["tools"], request["temperature"]) == (Action("", [Call("c", "reboot")]), tools, 0)


@pytest.mark.parametrize("bad", [" ", "<think>Cut short", "<tool_call>{</tool_call>", calling("a", [1])])
def test_an_unusable_user_is_asked_again_and_then_fails(bad):
    assert ask(ask_user, [bad, "Hello."], [])[0] == Action("Hello.", [])
    with pytest.raises(HelperError, match="empty or had a malformed"):
        ask(ask_user, [bad] * READINGS, [])


@pytest.mark.parametrize(("function", "argument"), [(ask_user, []), (ask_judge, 1)])
def test_the_gateways_error_is_raised(function, argument):
    with pytest.raises(HelperError, match="It is down"):
        ask(function, [None], argument)


@pytest.mark.parametrize(
    "bad",
    [
        "Yes.",
        "{}",
        '{"results": []}',
        '{"results": [{"metExpectation": true}]}',
        '{"results": [{"metExpectation": true}, {"metExpectation": "maybe"}]}',
        '{"results": [1, 2]}',
    ],
)
def test_a_judge_without_a_verdict_on_each_assertion_is_asked_again_and_then_fails(bad):
    good = '<think>{}</think>```json\n{"results": [{"metExpectation": true}, {"metExpectation": false}]}\n```'
    results = json.loads(ask(ask_judge, [bad, good], 2)[0])["results"]
    assert results == [{"metExpectation": met, "expectedOutcome": "", "reasoning": ""} for met in (True, False)]
    with pytest.raises(HelperError, match="could not be read"):
        ask(ask_judge, [bad] * READINGS, 2)
