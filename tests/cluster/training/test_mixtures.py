import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.cluster.config.parse import load_recipe, parse_recipe, recipe_table
from counterturn.cluster.jobs.packaging import RECIPE, package_job
from counterturn.cluster.planning.task_sampler import MixtureComponent, training_requests

from support.commands import GAMES, groups, here, metrics, train

MIXTURE = [
    "env.name=mixture",
    "env.parts.guess.name=akinator",
    "env.parts.guess.weight=2",
    f"env.parts.chat.name={GAMES}:Chatter",
    f"env.parts.unseen.name={GAMES}:Tail",
    "env.parts.unseen.longest=2",
    "env.parts.unseen.weight=0",
]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_parts_come_by_weight_and_each_plays_all_its_tasks_before_any_again(weights):
    recipe = load_recipe("demo", [f"rollout.groups={sum(weights)}"])
    shares = [MixtureComponent(range(7), f"p{index}", 10 * index, weight / 10) for index, weight in enumerate(weights)]
    steps = [training_requests(recipe, shares, step) for step in range(1, 8)]
    for share, weight in zip(shares, weights, strict=True):
        assert {sum(order.part == share.part for order in orders) for orders in steps} == {weight}
        tasks = [order.task - share.first for orders in steps for order in orders if order.part == share.part]
        assert sorted(tasks[:7]) == list(range(7)) and set(Counter(tasks).values()) == {weight}


def test_a_mixture_trains_resumes_and_reports_each_part(tmp_path):
    train(tmp_path, *MIXTURE, "steps=1").json()
    train(tmp_path, *MIXTURE).json()
    line = metrics(tmp_path)[-1]
    assert line["chat/reward"] == 0.75 and "unseen/reward" not in line and line["eval_unseen/turns"] == 2
    assert line["reward"] == pytest.approx((2 * line["guess/reward"] + 0.75) / 3) and "guess/env_questions" in line
    kinds = [(group.task >= 128, group.episodes[0].prompt[0]["content"] == "Hello") for group in groups(tmp_path)]
    assert Counter(kinds) == {(False, False): 4, (True, True): 2}
    assert {(group.part, group.task >= 128) for group in groups(tmp_path)} == {("guess", False), ("chat", True)}
    assert "env.parts.guess.weight was 2.0" in train(tmp_path, *MIXTURE, "env.parts.guess.weight=3").err
    assert "the order of env.parts" in train(tmp_path, *reversed(MIXTURE)).err


def test_play_numbers_a_mixtures_tasks_part_after_part(tmp_path):
    (tmp_path / "actions").write_text(json.dumps(["Hi"]))

    def play(task):
        return here("play", "demo", *MIXTURE, "--task", task, "--actions", tmp_path / "actions", "--json")

    firsts = [play(task).json()["messages"][0]["content"][:5] for task in (127, 128, 227, 228)]
    assert firsts == ["I hav", "Hello", "Hello", "Go."] and "has 1228" in play(1228).err


def test_a_mixture_is_stored_and_shipped_with_its_parts_code(tmp_path):
    recipe = load_recipe("demo", MIXTURE)
    assert parse_recipe(recipe_table(recipe)) == recipe
    package_job("demo", MIXTURE, tmp_path)
    assert load_recipe(str(tmp_path / RECIPE)).parts["chat"].plugin.name == f"{tmp_path}/games.py:Chatter"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "needs parts"),
        ("env.candidates=4", "as env.parts.NAME.candidates"),
        ("env.parts.a.weight=1", "no env.parts.a.name"),
        ("env.parts.A.name=akinator", "A part's name"),
        ("env.parts.a.name=akinator env.parts.a.candidate=4", "Did you mean env.parts.a.candidates"),
        ("env.parts.a.name=akinator env.parts.a.weight=-1", "at least 0"),
        ("env.parts.a.name=akinator env.parts.a.weight=0", "above 0"),
        ("env.parts.a.name=akinator env.parts.a.holdout=1", "env.parts.a has no task"),
    ],
)
def test_a_mistake_in_a_mixture_is_named(overrides, message):
    result = here("check", "demo", "env.name=mixture", *overrides.split())
    assert result.code == 2 and message in result.err
