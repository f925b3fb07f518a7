"""Tests the twenty-questions environment."""

import math
from statistics import fmean, median

import pytest

from counterturn.envs import InputError
from counterturn.envs.benchmarks.twenty_questions.game import TwentyQuestions
from counterturn.envs.benchmarks.twenty_questions.questions import DISTINCT, QUESTIONS, TRUE_OF


def say(game, text):
    return game.step({"role": "assistant", "content": text})


def begin(task=0, **keys):
    """Returns a game, its candidates and its hidden number."""
    game = TwentyQuestions(**keys)
    shown = game.reset(task, 0).messages[-1]["content"].split()[-game.candidates :]
    return game, list(map(int, shown)), int(game.gold_answer().removeprefix("Answer: "))


def test_the_questions_mean_what_they_say():
    assert len(QUESTIONS) == 20
    assert TRUE_OF["prime"] == {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59}
    assert (TRUE_OF["square"], TRUE_OF["cube"]) == ({1, 4, 9, 16, 25, 36, 49}, {1, 8, 27})
    assert TRUE_OF["tens_odd"] == {*range(10, 20), *range(30, 40), *range(50, 60)}


@pytest.mark.parametrize("task", range(20))
def test_all_the_questions_leave_only_the_hidden_number_and_their_bits_add_up(task):
    game, shown, hidden = begin(task, candidates=len(DISTINCT), max_questions=20)
    steps = [say(game, f"{question}?") for question in QUESTIONS]
    replies = [step.observation[0]["content"].splitlines()[0] for step in steps]
    assert replies == [f"{'is' if holds(hidden) else 'not'}_{question}" for question, holds in QUESTIONS.items()]
    assert steps[-1].info["state"] == f"{hidden} after 20"
    assert sum(step.info["bits"] for step in steps) == pytest.approx(math.log2(len(shown)))
    last = say(game, f"<think>Answer: 0</think>answer: {hidden}.")
    assert (last.reward, last.success, last.done) == (1, True, True)


def test_the_prompt_does_not_give_the_number_away():
    places = [shown.index(hidden) for _, shown, hidden in map(begin, range(400))]
    assert len(set(places)) == 40 and fmean(places) == pytest.approx(19.5, abs=2)


def test_a_question_may_have_spaces_and_an_unknown_one_is_wasted():
    game, _, _ = begin(max_questions=2)
    assert say(game, " Over 30 ?").observation[0]["content"] in ("is_over_30", "not_over_30")
    wasted = say(game, "over_31?")
    assert (wasted.observation[0]["content"], wasted.info["bits"]) == ("unknown\nNow answer.", 0)
    last = say(game, "even?")
    assert (last.reward, last.done, last.metrics["valid_action"]) == (0, True, 0)


@pytest.mark.parametrize(
    "form", ["Answer:", "Answer: {}0", "Answer: 99 or {}", "Answer: 99\nAnswer: {}", "Answer: 9" * 9]
)
def test_only_the_first_number_counts_as_the_answer(form):
    game, _, hidden = begin(task=1)
    last = say(game, form.format(hidden))
    assert hidden != 9 and (last.reward, last.done) == (0, True)


def test_the_demonstrator_plays_long_games_and_leaves_much_to_learn():
    game, wins, turns = TwentyQuestions(), [], []
    for task in range(400):
        game.reset(task, 0)
        count = 1
        while not (step := say(game, game.demonstrate([], 100 * task + count))).done:
            count += 1
        wins.append(step.success)
        turns.append(count)
    assert median(turns) == 9 and 0.3 < fmean(wins) < 0.45


@pytest.mark.parametrize("keys", [{"candidates": 1}, {"candidates": 60}, {"max_questions": 0}, {"haste": 2}])
def test_a_key_out_of_range_is_refused(keys):
    with pytest.raises(InputError, match=f"env.{next(iter(keys))}"):
        TwentyQuestions(**keys)
