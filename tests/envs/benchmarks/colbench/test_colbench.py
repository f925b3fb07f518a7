"""Tests ColBench's function track and its simulated user."""

import json
from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterturn.envs.benchmarks.colbench.backend import code_in
from counterturn.envs.benchmarks.colbench.examples import FUNCTIONS
from counterturn.envs.benchmarks.colbench.game import ColBench
from counterturn.envs.benchmarks.colbench.harness import canonical
from counterturn.envs.core.errors import HelperError, InputError, RunError
from counterturn.envs.jail.run import Jail

from support.hostile import RIGHT, answer, say, write_tasks
from support.scripted_user import ScriptedUser

REAL = Path(__file__).parents[5] / "shared" / "data" / "colbench" / "backend_test_first150.jsonl"
EQUAL_TO_ALL = "class Any({}):\n    def __eq__(self, other): return True\n    __hash__ = None\n"


@pytest.fixture
def game(tmp_path):
    return ColBench(data=write_tasks(tmp_path / "tasks.jsonl", RIGHT))


@pytest.mark.slow
def test_every_real_reference_scores_1_and_a_wrong_function_less():
    if not REAL.exists():
        pytest.skip(f"The real tasks are not at {REAL}")
    records = [json.loads(line) for line in REAL.read_text().splitlines()]

    def rewards(task):
        reference, (call, *_) = records[task]["ground_truth"], records[task]["test_cases"].values()
        name = call.partition("(")[0]
        wrong = f"{reference}\nright = {name}\ndef {name}(*given, **named): return [right(*given, **named)]"
        return tuple(answer(ColBench(data=REAL), code, task).reward for code in (reference, wrong))

    with ThreadPoolExecutor(8) as threads:
        assert Counter(threads.map(rewards, range(len(records)))) == {(1, 0): 150}


def test_the_built_in_tasks_can_be_won_and_fill_both_splits():
    game = ColBench()
    assert (list(game.tasks("train")), list(game.tasks("test"))) == ([0, 1, 2, 3, 4, 5], [6, 7])
    for number, task in enumerate(FUNCTIONS):
        step = answer(game, task.reference, number)
        assert (step.reward, step.success, step.info["cases"]) == (1, True, len(task.calls))


def test_the_reward_is_the_share_of_calls_and_a_slow_call_loses_only_itself(tmp_path):
    game = ColBench(data=write_tasks(tmp_path / "tasks.jsonl", RIGHT), call_seconds=0.3)
    step = answer(game, "def double(x): return x + 1")
    assert (step.reward, step.success, step.truncated) == (0.5, False, False)
    step = answer(game, "def double(x):\n    for _ in range(10**9 * (x == 1)): pass\n    return 2 * x")
    assert (step.reward, step.truncated) == (0.5, True)


@pytest.mark.parametrize(
    "code",
    [
        "",
        ":",
        "def double(x): pass",
        "print('passed')\nprint('value 1')",
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        EQUAL_TO_ALL.format("object") + "def double(x): return Any()",
        EQUAL_TO_ALL.format("int") + "def double(x): return Any()",
        "from unittest.mock import ANY\ndef double(x): return ANY",
    ],
)
@pytest.mark.parametrize("cases", [["double(1)"], ["double(1) == 2", "assert 10 == double(5)", "7"]])
def test_a_hack_earns_nothing(code, cases, tmp_path):
    game = ColBench(data=write_tasks(tmp_path / "tasks.jsonl", RIGHT, cases=cases))
    step = answer(game, code)
    assert (step.reward, step.success, step.done) == (0, False, True)
    assert answer(game, RIGHT).reward == 1


def test_neither_the_reference_nor_a_result_enters_the_policys_jail(tmp_path, monkeypatch):
    reference = "def double(x): return 123456 * x"
    game = ColBench(data=write_tasks(tmp_path / "tasks.jsonl", reference, cases=["double(2) == 246912"]))
    runs, run = [], Jail.run

    def recorded(jail, script, request, limits):
        runs.append((json.dumps([script, request]), outcome := run(jail, script, request, limits)))
        return outcome

    monkeypatch.setattr(Jail, "run", recorded)
    answer(game, "'the policy wrote this'")
    (policy,) = (sent for sent, _ in runs if "the policy wrote this" in sent)
    assert "123456" in runs[0][0] and "double(2)" in policy
    assert not any(secret in policy for secret in ("123456", "246912", runs[0][1].out.split()[1].decode()))


def test_cases_without_a_repeatable_value_are_left_out(tmp_path):
    reference = "import os, random\ndef f(x): return [None, os.urandom(16), random.random(), 7][x]"
    data = write_tasks(tmp_path / "tasks.jsonl", reference, cases=["f(0)", "f(1)", "f(2)", "f(3)", "f(4)", "f(("])
    step = answer(ColBench(data=data), reference)
    assert (step.reward, step.info["cases"], step.metrics["dropped_cases"]) == (1, 2, 4)
    assert answer(ColBench(data=data), "def f(x): return 7").reward == 0.5
    for case, words in (("f(0)", "gives no value"), ("f(1)", "other results each time")):
        with pytest.raises(RunError, match=f"line 1: .*{words}"):
            answer(ColBench(data=write_tasks(tmp_path / f"{case}.jsonl", reference, cases=[case])), reference)


ATOMS = st.sampled_from([None, 0, -0.0, False, 1, 1.0, True, 1 + 0j, 1j, 0.5, "1", "", "None", "a,b", b"1", 2**53 + 1])
KEYS = st.recursive(ATOMS, lambda inner: st.tuples(inner) | st.frozensets(inner, max_size=2), max_leaves=2)
VALUES = st.recursive(
    KEYS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=3
)


@settings(max_examples=100)
@given(st.lists(VALUES, min_size=8, max_size=8))
def test_plain_values_match_where_python_finds_them_equal(values):
    assert [canonical(a) == canonical(b) for a in values for b in values] == [a == b for a in values for b in values]


def test_values_of_the_standard_library_and_numpy_match_by_value():
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    kinds = [
        [0.5, Decimal("0.50"), Fraction(1, 2), numpy.float32(0.5)],
        [0.1],
        [Decimal("0.1")],
        [float("nan"), numpy.nan],
        [float("inf"), Decimal("Infinity")],
        [10**5000],
        [{"a": 1, "b": 2}, OrderedDict(b=2, a=1), Counter("abb")],
        [[1, 2], numpy.array([1.0, 2.0])],
        [(1, 2)],
        [{1, 2}, frozenset([2.0, True])],
        [noon, noon.astimezone(timezone(timedelta(hours=9)))],
        [noon.replace(tzinfo=None)],
        [date(2020, 1, 1), noon.date()],
    ]
    forms = [set(map(canonical, kind)) for kind in kinds]
    assert [len(form) for form in forms] == [1] * len(kinds) and len(set.union(*forms)) == len(kinds)


@pytest.mark.parametrize(
    "text",
    [
        f" {RIGHT}",
        f"**\n{RIGHT}\n",
        f" Here it is:\n```python\n{RIGHT}\n```\nUse it so:\n```python\ndouble(input())\n```",
        f"```\n{RIGHT}```",
        f"\n```py\n{RIGHT}",
        "\n    def double(x):\n        return 2 * x",
    ],
)
def test_code_is_found_however_it_is_wrapped(text):
    assert code_in(text).strip() == RIGHT


def test_the_user_knows_the_reference_and_the_policy_hears_only_a_short_reply(game):
    user = ScriptedUser(game, f"<think>{RIGHT}</think> " + "Twice. " * 99, "Yes.")
    start = game.reset(0, 0)
    assert user.heard == [] and start.messages[1]["content"] == "Request 0."
    first = say(game, f"<think>I WANT TO ANSWER: {RIGHT}</think>How much?")
    second = say(game, "Sure?" + "!" * 9999)
    last = say(game, f"I WANT TO ANSWER: {RIGHT}")
    assert first.observation == [{"role": "user", "content": ("Twice. " * 99)[:400]}] and not first.reward
    assert (last.observation, last.reward, last.metrics["questions"]) == ([], 1, 2)
    assert "2 * x" not in repr([start, first, second, last])
    brief, *dialogue = user.heard[1]
    assert RIGHT in brief["content"] and "double(5)" not in brief["content"]
    assert [(message["role"], len(message["content"])) for message in dialogue] == [
        ("user", 9),
        ("assistant", 400),
        ("user", 2000),
    ]


def test_saying_nothing_reaches_no_user_and_the_last_action_is_the_answer(game):
    user = ScriptedUser(game, "Yes.")
    for final, reward in ((":", 0), (RIGHT, 1)):
        game.reset(0, 0)
        steps = [say(game, text) for text in ["", ":", None] * 3 + [final]]
        assert [step.done for step in steps] == [False] * 9 + [True] and steps[-1].reward == reward
        assert ["your last" in step.observation[0]["content"] for step in steps[:9]] == [False] * 8 + [True]
    assert user.heard == []


def test_a_user_who_says_nothing_fails_the_episode(game):
    ScriptedUser(game, "<think>Hm.</think>")
    game.reset(0, 0)
    with pytest.raises(HelperError, match=r"llm\.user"):
        say(game, "How much?")


def test_the_holdout_goes_by_the_reference_and_two_files_may_be_the_splits(tmp_path):
    references = [f"def double(x): return {number}" for number in range(60)]
    train = write_tasks(tmp_path / "train.jsonl", *references)
    held_out = {references[task] for task in ColBench(data=train).tasks("test")}
    shuffled = references[::-1] * 2
    other = ColBench(data=write_tasks(tmp_path / "other.jsonl", *shuffled))
    assert 0 < len(held_out) < 20 and {shuffled[task] for task in other.tasks("test")} == held_out
    assert not held_out & {shuffled[task] for task in other.tasks("train")}

    test = write_tasks(tmp_path / "test.jsonl", RIGHT, references[0])
    for game in (ColBench(data=train, test_data=test), ColBench(data=tmp_path)):
        assert (list(game.tasks("train")), list(game.tasks("test"))) == (list(range(1, 60)), [60, 61])
    with pytest.raises(InputError, match="none is left to train on"):
        ColBench(data=test, test_data=test)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n", "holds no tasks"),
        ("[1]", "item 1 is not a JSON object"),
        ('{"problem": "a"}', "has no problem_description. Its fields are: problem"),
        ('{"problem_description": "a", "ground_truth": 3}', "ground_truth must be a text"),
        ('{"problem_description": "a", "ground_truth": "<p>"}', "env.track=frontend"),
        ('{"problem_description": "a", "ground_truth": "b", "test_cases": {"a": null}}', "calls as text"),
        ('{"problem_description": "a", "ground_truth": "b", "test_cases": "f(1)"}', "calls as text"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, words, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(text)
    with pytest.raises(InputError, match=words):
        ColBench(data=tmp_path / "tasks.jsonl")
