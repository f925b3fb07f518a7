"""Reading a reward, metrics and notes from what a user's code returns."""

import math
from decimal import Decimal

import numpy as np
import pytest
import torch

from counterturn.actors.rollout.stats import RolloutStats
from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.envs.hosting.results import checked
from counterturn.envs.toolkit.scores import read_score


@pytest.mark.parametrize(
    "one", [1, True, np.bool_(True), np.float16(1), np.ones((1, 1)), torch.ones(1, requires_grad=True), Decimal(1)]
)
def test_any_kind_of_number_is_a_reward_or_a_metric(one):
    assert read_score(one, "f").reward == 1
    step = read_score({"reward": one, "format_ok": one}, "f")
    assert (step.reward, step.success, step.metrics, step.info) == (1, True, {"format_ok": 1}, {})
    assert type(step.metrics["format_ok"]) is float


@pytest.mark.parametrize(
    ("result", "reward", "success", "metrics"),
    [
        ({"score": 0.8, "acc": True}, 0.8, True, {"acc": 1}),
        ({"score": 1.2, "acc": 0}, 1.2, False, {"acc": 0}),
        ({"score": 1, "acc": True, "success": False}, 1, False, {"acc": 1}),
        ({"reward": 1, "success": None}, 1, True, {}),
        ({"reward": 0.5, "score": 7}, 0.5, False, {"score": 7}),
        ({"reward": 1, "metrics": {"calls": 3, "reward": 9}, 5: 2}, 1, True, {"calls": 3, "reward": 9, "5": 2}),
        ({"reward": 0, "rewritten": 1, "unknown": None}, 0, False, {"own_rewritten": 1}),
    ],
)
def test_the_reward_the_success_and_the_metrics(result, reward, success, metrics):
    step = read_score(result, "f")
    assert (step.reward, step.success, step.metrics, step.info) == (reward, success, metrics, {})


def test_whatever_is_no_number_is_stored_and_never_costs_the_reward():
    loop = []
    loop.append(loop)
    notes = {"pred": np.str_("7"), "both": np.arange(2), "root": 1j, "kind": int, "loop": loop, "evidence": ["page"]}
    info = checked("step", read_score({"score": 1} | notes, "f")).info
    assert info == {
        "pred": "7",
        "both": [0, 1],
        "root": "1j",
        "kind": "<class 'int'>",
        "loop": "[[...]]",
        "own_evidence": ["page"],
    }


def test_a_metric_that_is_not_finite_is_left_out_of_its_mean():
    steps = [checked("step", read_score({"reward": 0, "x": x}, "f")) for x in (math.nan, 10**400, 1, 2)]
    episodes = [Episode(prompt=[], turns=[Turn(message={})], metrics={"x": [step.metrics["x"]]}) for step in steps]
    assert RolloutStats.of(Group(episodes=episodes)).means()["env_x"] == 1.5


@pytest.mark.parametrize(
    "result", [None, "1.0", math.nan, 10**400, [1], np.ones(2), {}, {"acc": 1}, {"reward": None, "score": 1}]
)
def test_a_result_without_a_finite_reward_is_refused(result):
    with pytest.raises(InputError, match="f must return a finite number"):
        read_score(result, "f")


def test_a_success_as_text_is_refused():
    with pytest.raises(InputError, match="true or false"):
        read_score({"reward": 0, "success": "false"}, "f")
