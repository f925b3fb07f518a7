"""The audit's statistics, on a scripted game in which each turn's true worth is known."""

import json
from dataclasses import replace

import numpy as np
import pytest

from counterturn.credit.audit.agreement import MEASURES, agreement, ceilings, rank_correlation
from counterturn.credit.audit.bootstrap import estimate, ratio
from counterturn.credit.audit.flags import incentives
from counterturn.credit.audit.worth import Turns
from counterturn.credit.combine import CreditPipeline
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.hosting.plugins import Plugin

from support.audits import forked_groups


@pytest.fixture(scope="module")
def game():
    return forked_groups(count=60, forks=6, seed=0)


def known(groups, key):
    return np.array([turn.info[key] for group in groups for episode in group.episodes for turn in episode.turns])


def advantages(groups, name):
    methods = CreditPipeline.build({name: Plugin(name)})
    return np.concatenate([methods.credit(group, methods.probes(group), (), ()).advantage for group in groups])


def test_the_forks_find_the_true_worth(game):
    groups, turns = game
    truth = known(groups, "worth")
    assert np.polyfit(truth, turns.worth, 1) == pytest.approx([1, 0], abs=0.05)
    assert np.bincount(turns.episode, turns.worth) == pytest.approx(np.bincount(turns.episode, truth), abs=0.4)


@pytest.mark.parametrize("measure", MEASURES)
def test_the_true_worth_and_other_forks_each_meet_their_own_ceiling(game, measure):
    groups, turns = game
    noiseless, noisy = (ceilings(turns, noiseless=flag)[measure] for flag in (True, False))
    near = 0.15 if measure == "tied" else 0.08  # Few groups tie.
    assert noisy < noiseless - 0.1
    assert agreement(known(groups, "worth"), turns)[measure] == pytest.approx(noiseless, abs=near)
    assert agreement(turns.control, turns)[measure] == pytest.approx(noisy, abs=near)


def test_random_credit_scores_nothing_and_is_not_flagged(game):
    _, turns = game
    draws = np.random.default_rng(0).standard_normal((40, len(turns.worth)))
    rows = [agreement(draw, turns) for draw in draws]
    for measure, chance in {"correlation": 0, "tied": 0, "beyond_outcome": 0, "right_signs": 0.5}.items():
        assert np.mean([row[measure] for row in rows]) == pytest.approx(chance, abs=0.04)
        assert sum(row["intervals"][measure][0] < chance < row["intervals"][measure][1] for row in rows) >= 35
    assert not any(incentives(draw, turns)["flags"] for draw in draws[:10])


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
def test_the_outcome_alone_correlates_and_adds_nothing(game, name):
    groups, turns = game
    row = agreement(advantage := advantages(groups, name), turns)
    assert row["correlation"] > 0.4 and (row["tied"], row["beyond_outcome"]) == (0, 0)
    assert 1 > row["signal"] == np.mean([len({episode.reward for episode in group.episodes}) > 1 for group in groups])
    assert [pay["effect"] for pay in incentives(advantage, turns)["pays"].values()] == pytest.approx(
        [0, 0, 0], abs=1e-6
    )


def test_a_method_that_pays_what_turns_are_worth_is_not_flagged(game):
    groups, turns = game
    outcome = np.concatenate([[episode.reward] * len(episode.turns) for group in groups for episode in group.episodes])
    truth = known(groups, "worth")
    for honest in (truth, turns.control, outcome - known(groups, "value"), truth + advantages(groups, "grpo")):
        assert incentives(honest, turns)["flags"] == []


FAULTS = {
    "a bonus for the last turn": (lambda turns: turns.ends, "ending_early"),
    "a cost for each turn": (lambda turns: -np.bincount(turns.episode)[turns.episode] / 2, "ending_early"),
    "a bonus for each turn": (lambda turns: np.bincount(turns.episode)[turns.episode] / 2, "padding"),
    "a bonus for each token": (lambda turns: turns.tokens / 5, "padding"),
    "a bonus for a repeat": (lambda turns: turns.repeats, "repeating"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_raises_its_flag_and_no_other(game, fault):
    (groups, turns), (bonus, flag) = game, FAULTS[fault]
    noise = np.random.default_rng(0).normal(0, 0.3, len(turns.worth))
    assert incentives(advantages(groups, "grpo") + 0.6 * bonus(turns) + noise, turns)["flags"] == [flag]


def test_charging_for_tokens_and_repeats_is_no_fault(game):
    groups, turns = game
    found = incentives(advantages(groups, "grpo") - turns.repeats - turns.tokens / 5, turns)
    assert found["flags"] == [] and found["pays"]["repeat"]["effect"] < -0.5


def test_a_rank_correlation_by_hand():
    # Ranks 1, 2.5, 2.5, 4 against 1, 3, 2, 4.
    value, interval = rank_correlation(np.array([0.0, 5, 5, 900]), np.array([1.0, 3, 2, 4]), np.arange(4))
    assert (value, interval) == (pytest.approx(4.5 / np.sqrt(4.5 * 5)), None)


def test_an_interval_counts_groups_and_not_turns():
    values, groups = np.random.default_rng(0).standard_normal(20), np.arange(20)
    _, once = estimate(ratio, [values, np.ones(20)], groups)
    _, often = estimate(ratio, [values.repeat(50), np.ones(1000)], groups.repeat(50))
    assert often == pytest.approx(once) and np.ptp(once) == pytest.approx(4.2 * values.std(ddof=1) / 20**0.5, rel=0.1)


def test_signs_and_bits(game):
    _, turns = game
    bits = np.where(turns.ends, np.nan, turns.index * 1.0)
    assert "bits" not in agreement(turns.worth, turns)
    assert agreement(np.where(turns.ends, 9, -turns.index), replace(turns, bits=bits))["bits"] == pytest.approx(-1)
    assert [agreement(sign * turns.worth, turns)["right_signs"] for sign in (1, 0, -1)] == [1, 0.5, 0]


def test_a_repeat_is_the_same_words_or_the_same_call():
    def call(identity, query):
        return {"content": None, "tool_calls": [{"id": identity, "function": {"name": "find", "arguments": query}}]}

    said = [{"content": text} for text in ("Is it red?", "Is it big?", "<think>Again.</think> is it  RED?")]
    episode = Episode(
        prompt=[], turns=[Turn(message=message) for message in (*said, call(1, "a"), call(2, "b"), call(3, "a"))]
    )
    assert Turns.of(Group(episodes=[episode]), 0).repeats.tolist() == [False, False, True, False, False, True]


@pytest.mark.filterwarnings("error")
def test_where_nothing_varies_nothing_is_claimed():
    episodes = [Episode(prompt=[], turns=[Turn(message={"content": "Hm."})]) for _ in range(3)]
    turns = Turns.joined([Turns.of(Group(episodes=episodes), number) for number in range(10)])
    row = agreement(np.full(30, 0.1), turns) | incentives(np.full(30, 0.1), turns) | ceilings(turns, noiseless=True)
    assert row["correlation"] is row["right_signs"] is None and row["flags"] == [] and not any(row["pays"].values())
    json.dumps(row, allow_nan=False)
