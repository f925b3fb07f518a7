"""Tests Akinator's exact oracle, candidate sampling, splits and rewards."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.envs import InputError
from counterturn.envs.benchmarks.akinator.game import Akinator
from counterturn.envs.benchmarks.akinator.oracle import Oracle
from counterturn.envs.data.table import Table, read_table

COLUMNS = ("age", "education", "education_num", "job", "income", "city", "sex", "grade", "note")
ROW = ("45", "Some-college", "10", "Not-in-work", "<=50K", "St. Louis", "女", "A", "")
OTHER = ("-1.5", "9th", "5", "nurse", ">50K", "Lima", "男", "B", "x")


def say(environment, text):
    return environment.step({"role": "assistant", "content": text})


def shown_rows(start):
    return [tuple(line.split(" | ")[1:]) for line in start.messages[1]["content"].splitlines()[1:]]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Is age over 40?", True),
        ("Is age over 45?", False),
        ("is the person's AGE at least 45", True),
        ("Is their age 45 or less?", True),
        ("Is age <= 44.5?", False),
        ("Is age between 40 and 50?", True),
        ("Is age greater than -2?", True),
        ("Is age under 1,000?", True),
        ("Is age 45.0?", True),
        ("Is age 450?", False),
        ("Is age not over 40?", False),
        ("Is education_num 10?", True),
        ("Is education num below 6?", False),
        ("Is the education some college?", True),
        ("Is education 9th or Some-college?", True),
        ("Is education equal to 9th?", False),
        ("Is job Not-in-work?", True),
        ("Is job not nurse?", True),
        ("Is the person a nurse?", False),
        ("Is income <=50K?", True),
        ("Is income >50K?", False),
        ("Is the city St. Louis?", True),
        ("Is sex 女?", True),
        ("Is grade A?", True),
        ("Is note empty?", True),
        ("Left: P1 P2\nHmm. **Is the city Lima?** That would help.", False),
        ("Is the city Lima? Is age over 40?", True),
        # No answer is better than a wrong one.
        ("Is age over 40 and job nurse?", None),
        ("Is age over 50 or under 46?", None),
        ("Is job manual?", None),
        ("Is note over 3?", None),
        ("Is note not over 3?", None),
        ("Is it P1?", None),
        ("Is it 45?", None),
        ("What is the age?", None),
        ("", None),
        ("Is age " + "not " * 10_000 + "?", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_oracle(question, answer):
    holds = Oracle(Table(COLUMNS, [ROW, OTHER])).understand(question)
    assert (holds(ROW) if holds else None) is answer


def test_the_oracle_is_right_about_every_value_of_a_real_table(adult):
    table = read_table(adult)
    oracle = Oracle(table)
    for column, name in enumerate(table.columns):
        for value in sorted({row[column] for row in table.rows})[:100]:
            holds = oracle.understand(f"Is {name} {value}?")
            assert [holds(row) for row in table.rows[:50]] == [row[column] == value for row in table.rows[:50]]


def test_task_n_hides_row_n_and_exactly_one_guess_wins(adult):
    game = Akinator(data=adult, columns=("Age", "occupation", "sex"), candidates=8)
    rows = shown_rows(game.reset(2, seed=7))
    assert len(set(rows)) == 8
    rewards = [game.reset(2, seed=7) and say(game, f"Answer: P{number}").reward for number in range(1, 10)]
    assert rewards == [float(row == ("38", "Exec-managerial", "Male")) for row in rows] + [0]
    assert sum(rewards) == 1


def test_questions_cost_and_report_their_bits():
    game = Akinator(question_cost=0.1)
    rows = shown_rows(game.reset(0, seed=1))
    target = game._pool.table.rows[0]
    step = say(game, f"Is the pet {target[3]}?")
    assert step.observation == [{"role": "user", "content": "Yes."}]
    assert step.info["bits"] == math.log2(4 / sum(row[3] == target[3] for row in rows))
    assert say(game, "gibberish").observation[0]["content"] == "Unknown."
    end = say(game, f"**Answer:** p{rows.index(target) + 1}.")
    assert (end.done, end.success, end.reward) == (True, True, pytest.approx(0.8))
    assert end.metrics == {"questions": 2, "questions_over_bound": 0, "drifted": 0}


def test_the_last_question_is_followed_by_a_demand_for_a_guess():
    game = Akinator(max_questions=1)
    game.reset(0, seed=1)
    assert "No questions are left" in say(game, "Is the pet cat?").observation[0]["content"]
    end = say(game, "Is the pet dog?")
    assert (end.done, end.success, end.reward) == (True, False, 0)


@pytest.mark.parametrize("action", ["<think>Answer: P1</think>Is the pet cat?", "<think>Perhaps Answer: P1"])
def test_a_guess_inside_reasoning_is_none(action):
    game = Akinator()
    game.reset(0, seed=1)
    assert not say(game, action).done


def test_the_place_of_the_target_gives_nothing_away():
    game = Akinator()
    wins = sum(game.reset(5, seed) and say(game, "Answer: P1").reward for seed in range(800))
    assert 160 < wins < 240


def test_a_small_training_split_is_never_filled_up_with_held_out_rows(tmp_path):
    (tmp_path / "train.csv").write_text("job\nbaker\npilot\nnurse\n")
    (tmp_path / "test.csv").write_text("job\njudge\nclerk\n")
    game = Akinator(data=tmp_path)
    for task in game.tasks("train"):
        lines = game.reset(task, seed=task).messages[1]["content"].splitlines()[1:]
        assert sorted(line.split()[-1] for line in lines) == ["baker", "nurse", "pilot"]


def test_a_common_row_is_the_target_no_more_often_than_a_rare_one(tmp_path):
    (tmp_path / "t.csv").write_text("job\n" + "baker\n" * 50 + "pilot\nnurse\n")
    assert len(Akinator(data=tmp_path / "t.csv", candidates=3, holdout=0).tasks("train")) == 3


@pytest.mark.parametrize(
    ("question", "truths"),
    [("Is grade A-?", [False, True]), ("Is grade A?", [True, False]), ("Is score over .5?", [True, False])],
)
def test_a_trailing_minus_and_a_leading_point_count(question, truths):
    table = Table(("grade", "score"), [("A", "0.7"), ("A-", ".4")])
    assert list(map(Oracle(table).understand(question), table.rows)) == truths


def test_no_row_is_shown_in_both_splits(adult):
    game = Akinator(data=adult, columns=("age", "sex"))
    train, test = (
        {row for task in game.tasks(split) for row in shown_rows(game.reset(task, task))} for split in ("train", "test")
    )
    assert test and train and not test & train


@given(st.integers(0, 127), st.integers(0, 2**63 - 1))
def test_the_demonstrator_keeps_true_track_of_who_is_left(task, seed):
    game = Akinator(haste=0, silence=0.2, max_questions=200)
    game.reset(task, seed)
    for turn in range(201):
        action = game.demonstrate([], seed + turn)
        if (step := say(game, action)).done:
            break
        assert step.observation[0]["content"] != "Unknown."
    assert step.success
    assert re.fullmatch(r"Left: (P\d)\nAnswer: \1", action)


def test_too_few_distinct_rows_are_refused(tmp_path):
    (tmp_path / "few.csv").write_text("a,b\n1,x\n1,X\n2,y\n1.0,x\n")
    with pytest.raises(InputError, match=r"2 distinct rows .* fewer than env\.candidates=4"):
        Akinator(data=tmp_path / "few.csv")
