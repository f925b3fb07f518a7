"""Tests the interview environment."""

import csv
import random
from collections import Counter

import pytest

from counterturn.cluster.config.parse import load_recipe
from counterturn.envs import InputError
from counterturn.envs.benchmarks.interview.game import Interview
from counterturn.envs.hosting.build import build_environment

from support.census import census_rows, write_census


def interview(path, **keys):
    return Interview(**{"data": path, "target": "relationship", "max_questions": 2} | keys)


def say(game, text):
    return game.step({"role": "assistant", "content": text})


def test_the_policy_sees_only_the_fields_that_it_asks_for_and_wins_with_the_label(tmp_path):
    game, row = interview(write_census(tmp_path)), census_rows()[5]
    rules, _ = game.reset(5, 0).messages
    assert "marital status?" in rules["content"]
    assert "relationship?" not in rules["content"]
    assert game.reset(6, 0).messages[0] == game.reset(5, 0).messages[0] == rules
    assert say(game, "Marital_Status?").observation[0]["content"] == row["marital_status"]
    known = f"marital status: {row['marital_status']}\nsex: {row['sex']}\n"
    assert say(game, "<think>age?</think>sex").observation[0]["content"] == f"{known}Now answer."
    last = say(game, game.gold_answer())
    assert (last.reward, last.success, last.done) == (1, True, True)
    assert last.metrics == {"valid_action": 1, "questions": 2}


def test_the_label_cannot_be_asked_for_and_a_wasted_question_counts(tmp_path):
    game = interview(write_census(tmp_path), columns=("sex", "relationship"))
    game.reset(0, 0)
    for text, reply in (("relationship?", "There is no such field."), ("sex? age?", "Now answer.")):
        step = say(game, text)
        assert step.observation[0]["content"] == reply
        assert step.metrics == {"valid_action": 0}
    last = say(game, "sex?")
    assert (last.reward, last.done, last.metrics["valid_action"]) == (0, True, 0)


@pytest.mark.parametrize("text", ["Answer: Husband, Wife", "Answer: Wife\nAnswer: Husband", "Answer:"])
def test_listing_labels_earns_nothing(tmp_path, text):
    game = interview(write_census(tmp_path))
    for task in range(4):
        game.reset(task, 0)
        assert say(game, text).reward == 0


def test_each_split_holds_each_label_equally_often_whatever_the_files_order_and_spelling(tmp_path):
    def splits(path, rows):
        game = interview(path, labels=("Wife", "Husband"))
        return [[tuple(rows[task].values()) for task in game.tasks(split)] for split in ("train", "test")]

    rows = census_rows() + [row | {"age": "99"} for row in census_rows()[::4]] + census_rows()[:9]
    shuffled = random.Random(0).sample(rows, len(rows))
    train, test = splits(write_census(tmp_path, rows), rows)
    with (tmp_path / "other.csv").open("w") as file:
        header = [name.replace("_", ".") for name in rows[0]]
        csv.writer(file).writerows([header, *(row.values() for row in shuffled)])
    assert splits(tmp_path / "other.csv", shuffled) == [train, test]
    assert len({*train, *test}) == len(train) + len(test)
    for split in (train, test):
        assert Counter(row[-1] for row in split) == {"Husband": len(split) / 2, "Wife": len(split) / 2}


def test_the_demonstrator_learns_from_the_training_split_alone(tmp_path):
    write_census(tmp_path, census_rows()[:20], "train.csv")
    swap = {"Husband": "Wife", "Wife": "Husband"}
    contrary = [
        row | {"relationship": swap[row["relationship"]]} for row in census_rows() if row["relationship"] in swap
    ]
    write_census(tmp_path, contrary, "test.csv")
    game = interview(tmp_path, columns=("sex",), labels=("Husband", "Wife"))
    for split, reward in (("train", 1), ("test", 0)):
        assert game.tasks(split)
        for task in game.tasks(split):
            game.reset(task, 0)
            assert [say(game, game.demonstrate([], 0)).reward for _ in range(2)] == [0, reward]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data": None}, "needs a table in env.data"),
        ({"target": "relation"}, "Did you mean relationship"),
        ({"labels": ("Husband", "Wive")}, "Did you mean Wife"),
        ({"target": "age"}, "2 to 20 labels"),
        ({"columns": ("relationship",)}, "no column to ask for"),
    ],
)
def test_a_key_that_does_not_fit_the_table_is_refused(tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        interview(write_census(tmp_path), **keys)


def test_on_the_real_table_the_choice_of_questions_decides_the_success(adult):
    game = build_environment(load_recipe("interview", [f"env.data={adult}"]).env)
    tasks = game.tasks("test")

    def success(questions):
        wins = 0
        for task in tasks:
            game.reset(task, 0)
            for question in questions:
                say(game, question)
            wins += say(game, game.demonstrate([], 0)).success
        return wins / len(tasks)

    assert len(tasks) >= 256
    useless = ["native country?"] * 3
    assert success(useless) < 0.35 < 0.75 < success(["sex?", "marital status?", "age?"])
