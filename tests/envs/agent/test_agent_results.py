"""What an agent says about its turns: their rewards, the gold answer, and which are not to be trained."""

import math

import numpy as np
import pytest
from multidict import CIMultiDict

from counterturn.envs import InputError, read_tasks
from counterturn.envs.agent.marks import is_to_be_trained
from counterturn.envs.agent.results import Reply, gold_answer_of, read_result, require_answers

REPLIES = [Reply("a"), Reply(None, trained=False), Reply("b", trained=False), Reply("c")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([1, 2, 3], [1, 0, 2, 3]),
        (np.array([1, 3]), [1, 0, 0, 3]),
        ((None, True), [0, 0, 0, 1]),
        ({"c": 3, "a": -1}, [-1, 0, 0, 3]),
    ],
)
def test_turn_rewards_follow_the_replies_that_the_agent_received(given, expected):
    step = read_result({"reward": 0.5, "turn_rewards": given}, "f", REPLIES)
    assert (step.reward, step.turn_rewards, step.success, step.metrics, step.info) == (0.5, expected, False, {}, {})


def test_turn_rewards_alone_are_a_result():
    step = read_result({"turn_rewards": [0.5, 0.5]}, "f", REPLIES)
    assert (step.reward, step.success) == (0, True)
    assert not read_result({"turn_rewards": [0.5, 0.5], "acc": False}, "f", REPLIES).success


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([1] * 4, "each of the 3 replies that it received, or for each of the 2 that are trained, and have 4"),
        ({"d": 1}, "the id of no reply"),
        ([1, math.nan], "Each of the .* must be a finite number"),
        (1.0, "must be a list"),
    ],
)
def test_turn_rewards_that_do_not_fit_are_refused(given, words):
    with pytest.raises(InputError, match=words):
        read_result({"reward": 1, "turn_rewards": given}, "f", REPLIES)


def test_a_gold_answer_is_text_from_the_result_or_from_a_column(tmp_path):
    step = read_result({"reward": 1, "gold_answer": 42.0}, "f", REPLIES)
    assert (step.gold_answer, step.metrics, read_result(1, "f", REPLIES).gold_answer) == ("42", {}, None)
    (path := tmp_path / "tasks.jsonl").write_text('{"q": 1}\n{"q": 2, "Gold Answer": 7, "city": "Lima"}\n')
    tasks = read_tasks(path)
    assert [gold_answer_of(tasks[1], None), gold_answer_of(tasks[1], "city")] == ["7", "Lima"]
    assert gold_answer_of(tasks[0], "city") == ""
    require_answers(tasks, "city")
    with pytest.raises(InputError, match="no task has such a column"):
        require_answers(tasks, "town")


def test_a_call_is_marked_by_its_models_name_or_by_a_header():
    def trained(model, **headers):
        return is_to_be_trained({"model": model}, CIMultiDict(headers))

    assert all([trained("policy"), trained(None), trained("policy", **{"Counterturn-Train": "true"})])
    assert not any(
        [trained("untrained"), trained("openai/gpt-untrained"), trained("x", **{"counterturn-train": "False"})]
    )
    with pytest.raises(InputError, match="true or false"):
        trained("policy", **{"Counterturn-Train": "no"})
