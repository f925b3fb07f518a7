from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.credit import Credit, Method, standardize
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.stored import by_episode
from counterturn.credit.core.trained import trained_group
from counterturn.credit.methods.infopo import InfoPO
from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.envs.core.errors import RunError


def make_group(rewards, lengths=None):
    def turn(length):
        return Turn(message={}, action=[0] * length, observation=[{"role": "user", "content": "Yes."}])

    pairs = zip(rewards, lengths or [[1]] * len(rewards), strict=True)
    return Group(
        episodes=[Episode(prompt=[], reward=reward, turns=list(map(turn, lengths))) for reward, lengths in pairs]
    )


def credit(methods, group, gains=()):
    """Answers each probe so that its turn has the next of `gains`."""
    credit_pipeline, scored = CreditPipeline(methods), trained_group(group)
    actions = [np.zeros(len(turn.action)) for episode in scored.episodes for turn in episode.turns]
    answers = [np.array([-gain]) for gain in gains]
    return by_episode(group, credit_pipeline.credit(scored, credit_pipeline.probes(scored), actions, answers))


def advantages(episodes):
    return [turn["advantage"] for episode in episodes for turn in episode]


def test_grpo_example():
    assert advantages(credit({}, make_group([1, 0, 0, 0]))) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-4)


def test_infopo_gain_example():
    methods, group = CreditPipeline({"infopo": InfoPO()}), make_group([1], [[1, 2]])
    found = methods.credit(group, methods.probes(group), [np.zeros(1), np.array([-0.2, -0.4])], [np.array([-1, -1.2])])
    first, last = by_episode(group, found)[0]
    assert first["parts"]["gain"] == pytest.approx(0.8)
    assert "gain" not in last["parts"]


@pytest.mark.parametrize(
    ("rewards", "spread", "gate", "expected"),
    [
        ([1, 0], True, 0.1956, [0.6907, 0.6333, 0.7071, -0.4940, -0.7071]),
        ([0, 0], True, 0.5, [-0.0419, -0.1886, 0, 0.5448, 0]),
        ([0, 0], False, 0.5, [0.1987, -0.2980, 0, -0.1987, 0]),
    ],
)
def test_infopo_advantage_examples(rewards, spread, gate, expected):
    found = credit({"infopo": InfoPO(spread=spread)}, make_group(rewards, [[4, 2, 2], [1, 2]]), [0.8, 0.3, 0.4])
    assert advantages(found) == pytest.approx(expected, abs=1e-4)
    assert found[0][0]["parts"]["gate"] == pytest.approx(gate, abs=1e-4)


@pytest.mark.parametrize("rewards", [[float(np.float32(0.35))] * 7, [0.35, float(np.float32(0.35)), 0.1 + 0.25], [1.0]])
@pytest.mark.parametrize("methods", [{}, {"infopo": InfoPO()}])
def test_ties_give_exactly_zero(methods, rewards):
    assert advantages(credit(methods, make_group(rewards))) == [0.0] * len(rewards)


def test_the_baseline_is_over_episodes_and_not_turns():
    found = advantages(credit({}, make_group([1, 0], [[1, 1, 1], [1]])))
    assert found == pytest.approx([0.7071] * 3 + [-0.7071], abs=1e-4)


def test_a_failed_episode_is_no_loss():
    group = make_group([1, 0, 0, 1])
    group.episodes[2].end = "failed"
    found = credit({}, group)
    assert found[2] == []
    assert advantages(found) == pytest.approx(standardize([1, 0, 1]))


@given(st.lists(st.integers(-50, 50), min_size=2, max_size=9).filter(lambda values: len(set(values)) > 1))
def test_standardized_values_have_mean_0_and_sample_deviation_1(values):
    assert standardize(values).mean() == pytest.approx(0, abs=1e-9)
    assert standardize(values).std(ddof=1) == pytest.approx(1, abs=1e-4)


@dataclass
class Reversal(Method):
    seen: float = 0

    def reshape(self, group, rewards):
        return -10 * rewards

    def credit(self, scored):
        return Credit(np.zeros(len(scored.turns)), statistics={"reward": scored.rewards.sum()})

    def advance(self, step, statistics):
        self.seen += statistics["reward"]


def test_shapers_run_first_and_gates_read_the_unshaped_reward():
    found = credit({"infopo": InfoPO(), "reversal": Reversal()}, make_group([1, 0]))
    assert advantages(found) == pytest.approx([-0.7071, 0.7071], abs=1e-4)
    assert found[0][0]["parts"]["gate"] == pytest.approx(0.1956, abs=1e-4)


def test_state_moves_once_a_step_from_the_sum_over_ranks():
    method, group = Reversal(), make_group([1, 0])
    methods = CreditPipeline({"reversal": method})
    methods.credit(group, methods.probes(group), (), ())
    methods.advance(1, [methods.statistics, {"grpo": Counter(), "reversal": Counter(reward=-5)}])
    methods.advance(2, [methods.statistics])
    assert method.seen == -15


@dataclass
class Constant(Method):
    gives_base: ClassVar[bool] = True
    values: tuple = (2.0, 2.0)

    def credit(self, scored):
        return Credit(np.array(self.values))


def test_one_method_gives_the_base():
    assert advantages(credit({"own": Constant()}, make_group([1, 0]))) == [2, 2]
    with pytest.raises(InputError, match="one and two each give the base"):
        CreditPipeline({"one": Constant(), "two": Constant()})


@pytest.mark.parametrize(("values", "message"), [((1.0,), "each of the 2 turns"), ((np.nan, 0), "not finite")])
def test_a_broken_method_is_named(values, message):
    with pytest.raises(RunError, match=f"own .*{message}"):
        credit({"own": Constant(values)}, make_group([1, 0]))


def test_the_terms_of_a_turn_sum_to_its_advantage():
    @dataclass
    class Split(Method):
        second: float = 2.0

        def credit(self, scored):
            return Credit(np.full(2, 3.0), terms={"first": np.ones(2), "second": np.full(2, self.second)})

    (turn,), _ = credit({"split": Split(), "idle": Method()}, make_group([1, 0]))
    assert {key: value for key, value in turn["terms"].items() if "grpo" not in key} == {
        "split.first": 1,
        "split.second": 2,
        "idle": 0,
    }
    assert sum(turn["terms"].values()) == pytest.approx(turn["advantage"])
    with pytest.raises(RunError, match="terms of the method split do not sum"):
        credit({"split": Split(second=1.0)}, make_group([1, 0]))
