import numpy as np
import pytest
import torch

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.stored import by_episode
from counterturn.credit.methods.ica import ICA
from counterturn.credit.methods.length_penalty import LengthPenalty
from counterturn.envs import Episode, Group, Turn
from counterturn.learner.losses.aggregation import SequenceRatios, summed_loss
from counterturn.learner.losses.policy import Tokens, policy_loss
from counterturn.learner.options.loss import LossOptions


def turn(**info):
    return Turn(message={}, action=[0], info=info)


def searched(*turns, success=False):
    """Each turn is a string with a letter for each unit."""
    return Episode(prompt=[], turns=[turn(evidence=list(units)) for units in turns], success=success)


def credit(episodes, *others, **options):
    methods, group = CreditPipeline({"ica": ICA(**options)} | dict(others)), Group(episodes=episodes)
    return methods.credit(group, methods.probes(group), (), ())


def units(result, key):
    return {unit["id"]: unit[key] for listed in result.details["evidence"] for unit in listed or ()}


def test_the_example():
    episodes = [searched("a", "b", success=True), searched("a", success=True), searched("b", "c"), searched("c")]
    result = credit(episodes)
    assert units(result, "delta") == {"a": 1, "b": 0, "c": -1}
    assert units(result, "kept") == {"a": True, "b": False, "c": False}
    assert result.parts["tool_reward"].tolist() == [1, 0, 1, 0, 0, 0]
    assert result.advantage == pytest.approx([1.2910, -0.6455, 1.2910, -0.6455, -0.6455, -0.6455], abs=1e-4)
    assert by_episode(Group(episodes=episodes), result)[3][0]["details"] == {
        "evidence": [{"tool": "act", "id": "c", "delta": -1, "kept": False}]
    }


def test_the_example_of_a_turns_ratio():
    log_ratios, sequences, zeros = torch.tensor([0.1, -0.05, 0.25]), SequenceRatios([3], [3]), torch.zeros(3)
    sequences.add(0, log_ratios)
    mean, length = sequences.of(0)
    same = {"entropy": zeros, "old": zeros, "sampler": zeros}
    tokens = Tokens(logprobs=log_ratios, advantage=zeros - 1, sequence_log_ratio=mean, sequence_length=length, **same)
    loss = LossOptions(name="gspo", ratio="turn")
    assert summed_loss(loss, policy_loss(loss, tokens)[0], tokens).item() == pytest.approx(1.1052, abs=1e-4)


def test_a_unit_that_all_acquired_and_one_acquired_again_earn_nothing():
    result = credit([searched("z", "a", "a", "", success=True), searched("z")])
    assert units(result, "delta") == {"z": 0, "a": 1}
    assert result.parts["tool_reward"].tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize(("weak", "kept"), [(9, "a"), (10, "ab"), (29, "abc"), (30, None)])
def test_a_tenth_is_rounded_up_and_ties_are_kept(weak, kept):
    """In floating point, a tenth of 30 rounds up to 4."""
    others = [f"weak{number}" for number in range(weak - 2)]
    wins = [searched(obtained, success=True) for obtained in (["a", "b", "c", *others], "abc", "ab", "a")]
    chosen = {name for name, kept in units(credit([*wins, searched("")], keep=0.1), "kept").items() if kept}
    assert chosen == set(kept or ["a", "b", "c", *others])


def test_each_tool_keeps_its_own_best():
    episodes = [searched("a", "b", success=True), searched("a", success=True), searched("")]
    assert units(credit(episodes, keep=0.1), "kept") == {"a": True, "b": False}
    episodes[0].turns[1].info["kind"] = "read"
    assert units(credit(episodes, keep=0.1), "kept") == {"a": True, "b": True}


def test_the_right_first_hop_is_paid_although_the_second_tells_more():
    episodes = [searched("a", "b", success=True), searched("a", "x"), searched("y", "z"), searched("y", "w")]
    assert credit(episodes, keep=0.1).advantage[0] == pytest.approx(-0.3536, abs=1e-4)
    right_hops, wrong_hops = np.split(credit(episodes).advantage, [3])
    assert right_hops == pytest.approx([1.2076] * 3, abs=1e-4)
    assert wrong_hops == pytest.approx([-0.7246] * 5, abs=1e-4)


def test_a_first_hop_that_every_episode_took_is_not_punished():
    episodes = [searched("a", "b", success=True), searched("a", "x")]
    assert credit(episodes).advantage == pytest.approx([0, 0.7071, 0, -0.7071], abs=1e-4)
    assert credit(episodes, skip_common=False).advantage == pytest.approx([-0.5, 1.5, -0.5, -0.5], abs=1e-4)


@pytest.mark.parametrize(
    ("second", "reward"),
    [
        ({"evidence": ["b"]}, -0.5),
        ({"evidence": ["a"]}, -0.75),
        ({"evidence": []}, -0.75),
        ({"kind": "invalid"}, -0.75),
    ],
)
def test_burning_the_budget_does_not_make_a_wrong_answer_cheaper(second, reward):
    turns = [turn(evidence=["a"], budget_used=0.5), turn(budget_used=1, **second), turn(budget_used=1, answered=True)]
    episodes = [Episode(prompt=[], turns=turns)]
    assert credit(episodes).parts["answer_reward"][-1] == reward
    assert credit(episodes, idle_relief=True).parts["answer_reward"][-1] == -0.5


def test_a_wrong_answer_costs_less_after_a_thorough_search():
    ends = [(True, 0.2, True), (False, 0, True), (False, 0.5, True), (False, 1, True), (False, 1, False)]
    episodes = [
        Episode(prompt=[], turns=[turn(evidence=[]), turn(budget_used=used, answered=said)], success=right)
        for right, used, said in ends
    ]
    result, expected = credit(episodes), np.array([1, -1, -0.75, -0.5, -1])
    assert result.parts["answer_reward"][1::2].tolist() == expected.tolist()
    assert result.advantage[1::2] == pytest.approx((expected - expected.mean()) / expected.std(ddof=1), abs=1e-5)
    assert not result.advantage[::2].any()  # A tool turn gets nothing of the outcome.


def test_an_episode_that_overflows_on_a_tool_turn_does_not_escape_its_cost():
    wrong = Episode(prompt=[], turns=[turn(evidence=[]), turn(budget_used=0.5, answered=True)])
    cut = Episode(prompt=[], turns=[turn(evidence=[], budget_used=0.5)] * 2, end="truncated")
    assert credit([wrong, cut]).advantage == pytest.approx([0, 0.7071, 0, -0.7071], abs=1e-4)
    assert not credit([wrong, wrong, searched("a")]).advantage.any()


def test_a_shaper_changes_the_answers_reward():
    episodes = [Episode(prompt=[], turns=[turn()] * length, success=True, reward=1) for length in (1, 2)]
    assert not credit(episodes).advantage.any()
    short, long, _ = credit(episodes, ("length", LengthPenalty(max_tokens=2, buffer=2))).advantage
    assert short > 0 > long
