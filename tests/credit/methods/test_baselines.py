import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.trained import trained_group
from counterturn.credit.methods.dr_grpo import DrGRPO
from counterturn.credit.methods.gigpo import GiGPO
from counterturn.credit.methods.length_penalty import LengthPenalty
from counterturn.credit.methods.rloo import RLOO
from counterturn.envs import Episode, Group, InputError, Turn


def turn(reward=0.0, seen="", length=1, **info):
    return Turn(
        message={}, action=[0] * length, observation=[{"role": "user", "content": seen}], reward=reward, info=info
    )


def episode(*turns):
    played = Episode(prompt=[], turns=list(turns))
    for taken in turns:
        played.reward += taken.reward
    return played


def outcomes(*rewards):
    return [episode(turn(reward)) for reward in rewards]


def credit(episodes, *methods):
    credit_pipeline = CreditPipeline({type(method).__name__: method for method in methods})
    group = trained_group(Group(episodes=episodes))
    return credit_pipeline.credit(group, credit_pipeline.probes(group), (), ())


@pytest.mark.parametrize(
    ("method", "win", "loss"),
    [
        (DrGRPO(), 0.75, -0.25),
        (RLOO(), 1, -0.3333),
        (GiGPO(), 3, -1),
        (GiGPO(standardize="neither"), 1.5, -0.5),
        (GiGPO(standardize="outcome"), 2.25, -0.75),
    ],
)
def test_examples(method, win, loss):
    assert credit(outcomes(1, 0, 0, 0), method).advantage == pytest.approx([win, loss, loss, loss], abs=1e-4)


@pytest.mark.parametrize("method", [DrGRPO(), RLOO(), GiGPO(), GiGPO(form="td")])
@pytest.mark.parametrize("rewards", [[0.35] * 7, [0.35, float(np.float32(0.35))], [0.7]])
def test_a_tie_and_a_group_of_one_give_exactly_zero(method, rewards):
    assert credit(outcomes(*rewards), method).advantage.tolist() == [0] * len(rewards)


@pytest.mark.parametrize(("method", "size"), [(DrGRPO(), 0.5), (RLOO(), 1)])
def test_each_scored_episode_counts_once(method, size):
    failed = Episode(prompt=[], turns=[turn()], end="failed")
    found = credit([episode(turn(), turn(), turn(1)), failed, episode(turn())], method)
    assert found.advantage.tolist() == [size, size, size, -size]


@given(st.lists(st.integers(-50, 50), min_size=2, max_size=8))
def test_rloo_subtracts_the_mean_of_the_others(rewards):
    expected = [reward - np.delete(rewards, index).mean() for index, reward in enumerate(rewards)]
    assert credit(outcomes(*rewards), RLOO()).advantage == pytest.approx(expected)


def test_gigpo_compares_the_turns_that_saw_the_same_state_at_any_depth():
    episodes = [
        episode(turn(seen="hall"), turn(1)),
        episode(turn(seen="cellar"), turn(seen="hall"), turn(0)),
    ]
    both = credit(episodes, GiGPO()).parts["turn"]
    assert both == pytest.approx([0.7071, 0.7071, -0.7071, 0, -0.7071], abs=1e-4)
    found = credit(episodes, GiGPO(standardize="outcome"))
    assert found.parts["return"] == pytest.approx([0.95, 1, 0, 0, 0])
    assert found.parts["turn"] == pytest.approx([0.475, 0.5, -0.475, 0, -0.5])
    assert found.advantage == pytest.approx([1.1821, 1.2071, -1.1821, -0.7071, -1.2071], abs=1e-4)


def test_gigpo_td_blames_the_turn_that_left_the_winning_states_and_none_after_it():
    def play(*states, reward):
        return episode(*(turn(state=state) for state in states), turn(reward))

    episodes = [play("asked", "right", reward=1), play("asked", "wrong", reward=0), play("asked", "right", reward=0)]
    found = credit(episodes, GiGPO(form="td", gamma=1))
    assert found.parts["state_value"] == pytest.approx([1 / 3, 1 / 3, 0.5, 1 / 3, 1 / 3, 0, 1 / 3, 1 / 3, 0.5])
    expected = np.array([0, 1 / 6, 0.5, 0, -1 / 3, 0, 0, 1 / 6, -0.5]) * 3**0.5
    assert found.advantage == pytest.approx(expected, abs=1e-5)


def test_gigpo_td_discounts_and_has_no_other_way_to_standardize():
    episodes = [episode(turn(seen="hall"), turn(1)), episode(turn(seen="cellar"), turn(seen="hall"), turn(0))]
    found = credit(episodes, GiGPO(form="td", gamma=0.5, omega=2))
    assert found.advantage == pytest.approx(np.array([0, 0.5, -0.25, 0.25, -0.5]) * 2 * 2**0.5, abs=1e-5)
    with pytest.raises(InputError, match="form=paper"):
        GiGPO(form="td", standardize="neither")


PLAYS = st.lists(st.tuples(st.integers(-3, 3), st.sampled_from("abc")), min_size=1, max_size=5)
"""Each turn's reward, and the state that it led to."""


@given(st.lists(PLAYS, min_size=2, max_size=5), st.sampled_from([0, 0.5, 0.95, 1]))
def test_gigpo_equals_its_formula_turn_by_turn(plays, gamma):
    totals = np.array([sum(reward for reward, _ in play) for play in plays])
    rows = [
        (total, play[t - 1][1] if t else None, sum(gamma**k * reward for k, (reward, _) in enumerate(play[t:])))
        for play, total in zip(plays, totals, strict=True)
        for t in range(len(play))
    ]
    expected = [
        (total - totals.mean()) / (totals.std(ddof=1) + 1e-6)
        + 0.7 * (value - np.mean([other for _, seen, other in rows if seen == state]))
        for total, state, value in rows
    ]
    episodes = [episode(*(turn(reward, state=state) for reward, state in play)) for play in plays]
    found = credit(episodes, GiGPO(omega=0.7, gamma=gamma, standardize="outcome"))
    assert found.advantage == pytest.approx(expected, abs=1e-9)
    peers = [[other for _, seen, other in rows if seen == state] for _, state, _ in rows]
    spreads = np.array([np.std(returns, ddof=len(returns) > 1) + 1e-6 for returns in peers])
    standardized = credit(episodes, GiGPO(omega=0.7, gamma=gamma)).parts["turn"]
    assert standardized == pytest.approx(found.parts["turn"] / spreads, abs=1e-6)


def test_gigpo_discounts_each_turns_reward_and_prefers_the_way_out_of_a_loop():
    found = credit([episode(turn(4, "hall"), turn(-1, "hall"), turn(2))], GiGPO(omega=2, gamma=0.5))
    assert found.parts["return"].tolist() == [4, 0, 2]
    assert found.advantage == pytest.approx([0, -1.4142, 1.4142], abs=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({"seen": "You go east.", "state": "hall"}, {"seen": "You go west.", "state": "hall"}, True),
        ({"seen": "Nothing happens.", "state": "hall"}, {"seen": "Nothing happens.", "state": "cellar"}, False),
        ({"seen": "a", "state": 0}, {"seen": "b", "state": 0}, True),
        ({"seen": "a", "state": [1, 2]}, {"seen": "b", "state": [1, 2]}, True),
        ({"seen": "a", "state": None}, {"seen": "b", "state": None}, False),
        ({"state": "hall"}, {"seen": "hall"}, False),
        ({"state": "start"}, {"seen": "start"}, False),
    ],
)
def test_gigpo_takes_the_environments_state_before_the_observation(first, second, same):
    found = credit([episode(turn(**first), turn(1)), episode(turn(**second), turn(0))], GiGPO())
    assert found.parts["turn"] == pytest.approx(0.7071 * np.array([1, same, -1, -1 * same]), abs=1e-4)


def test_gigpo_puts_a_reshaping_and_a_transcripts_reward_on_the_last_turn():
    transcript = Episode(prompt=[], turns=[turn(), turn()], reward=1)
    long = episode(turn(1, length=9), turn(length=6))
    found = credit([transcript, long], GiGPO(gamma=0.5), LengthPenalty(max_tokens=20, buffer=10))
    assert found.parts["return"].tolist() == [0.5, 1, 0.75, -0.5]


@pytest.mark.parametrize(("length", "penalty"), [(2, 0), (16, 0), (17, 0.125), (18, 0.25), (20, 0.5), (99, 0.5)])
def test_the_length_penalty_rises_over_the_buffer_with_all_of_an_episodes_actions(length, penalty):
    episodes = [episode(turn(length=length - 1), turn(1)), episode(turn(1))]
    found = credit(episodes, RLOO(), LengthPenalty(max_tokens=20, buffer=4, weight=0.5))
    assert found.advantage.tolist() == [-penalty, -penalty, penalty]
    assert found.parts["length_penalty"].tolist() == [penalty, penalty, 0]
    assert episodes[0].reward == 1


def test_the_length_penalty_has_dapos_defaults_and_counts_sampled_tokens_alone():
    episodes = [episode(turn(1, length=length)) for length in (16384, 18432, 20480)]
    episodes[1].turns[0].guidance_tokens, episodes[1].turns[0].bridge = 100, [0] * 50
    found = credit(episodes, LengthPenalty())
    assert found.parts["length_penalty"].tolist() == [0, 0.5, 1]
    assert found.advantage == pytest.approx([1, 0, -1], abs=1e-5)


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        (GiGPO, "gamma", 1.5),
        (GiGPO, "omega", -1),
        (LengthPenalty, "buffer", 0),
        (LengthPenalty, "max_tokens", 100),
        (LengthPenalty, "weight", -1),
    ],
)
def test_a_key_out_of_range_is_refused(method, key, value):
    with pytest.raises(InputError, match=key):
        method(**{key: value})
