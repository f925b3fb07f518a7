"""Tests `env.lucky_guesses`, which decides whether a guess among several rows can win."""

import pytest

from counterturn.envs.benchmarks.akinator.game import Akinator


@pytest.mark.parametrize(("lucky", "asks", "wins"), [(True, False, True), (False, False, False), (False, True, True)])
def test_without_lucky_guesses_a_right_answer_needs_the_others_ruled_out(lucky, asks, wins):
    game = Akinator(lucky_guesses=lucky, max_questions=7)
    header, first, *_ = (line.split(" | ") for line in game.reset(0, 0).messages[1]["content"].splitlines())
    for column, value in zip(header[1:], first[1:], strict=True) if asks else ():
        game.step({"role": "assistant", "content": f"Is the {column} {value}?"})
    step = game.step({"role": "assistant", "content": game.gold_answer()})
    assert (step.done, step.success, step.reward) == (True, wins, float(wins))
