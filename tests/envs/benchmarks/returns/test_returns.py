"""Tests the returns environment."""

from statistics import fmean

import pytest

from counterturn.envs import InputError
from counterturn.envs.benchmarks.returns.game import ORDERS, REMEDIES, WRITES, Returns


def say(game, text):
    return game.step({"role": "assistant", "content": text})


def play(task, wrong_at=None):
    """Follows the rules from what the policy is shown, except at one item. Returns every step."""
    game, steps = Returns(), []
    game.reset(task, 0)
    for item in range(game.items):
        steps += [say(game, "Could you say why?"), say(game, "Lookup")]
        reason, order = (step.observation[0]["content"].split()[-1].rstrip(".") for step in steps[-2:])
        right = REMEDIES[reason][ORDERS.index(order)]
        steps.append(say(game, next(tool for tool in WRITES if (tool == right) != (item == wrong_at))))
    return steps


@pytest.mark.parametrize("task", range(5))
def test_the_rules_win_in_twelve_turns(task):
    steps = play(task)
    assert [step.done for step in steps] == [False] * 11 + [True]
    assert (steps[-1].reward, steps[-1].success, steps[-1].metrics) == (1, True, {"right_remedies": 1})


@pytest.mark.parametrize("item", range(4))
def test_one_wrong_remedy_loses_and_nothing_shows_it(item):
    won, lost = play(3), play(3, wrong_at=item)
    assert [step.observation for step in lost] == [step.observation for step in won]
    assert (sum(step.reward for step in lost), lost[-1].metrics) == (0, {"right_remedies": 0.75})
    alike = [one.info == other.info for one, other in zip(won[:-1], lost[:-1], strict=True)]
    assert alike == [turn < 3 * item + 2 for turn in range(11)]


def test_a_remedy_needs_the_lookup_and_wording_leaves_the_state_alone():
    game = Returns(items=1)
    game.reset(0, 0)
    refused = say(game, "refund")
    assert (refused.observation[0]["content"], refused.done) == ("Error: call lookup first.", False)
    assert say(game, "Why?").info == say(game, "I could refund it. What happened?").info != refused.info


@pytest.mark.parametrize(("slip", "success"), [(0, 1), (0.25, 0.75**4), (1, 0)])
def test_the_demonstrator_slips_as_often_as_it_is_told(slip, success):
    game, wins = Returns(slip=slip), []
    for task in range(400):
        game.reset(task, 0)
        wins.append([say(game, game.demonstrate([], 100 * task + turn)) for turn in range(12)][-1].success)
    assert fmean(wins) == pytest.approx(success, abs=0.05)


@pytest.mark.parametrize("keys", [{"items": 0}, {"items": 13}, {"slip": -1}])
def test_a_key_out_of_range_is_refused(keys):
    with pytest.raises(InputError, match=f"env.{next(iter(keys))}"):
        Returns(**keys)
