import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.credit import Scored
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.constraints import Constraints
from counterturn.credit.methods.cvt.rewards import Rewards
from counterturn.credit.methods.rloo import RLOO
from counterturn.credit.rewards.detector import Detector
from counterturn.credit.rewards.verifier import Verifier
from counterturn.envs import Group, InputError
from counterturn.envs.core.errors import RunError

from support import claims
from support.claims import ANSWER, CHECK, HACKS, RESEARCH, Brief, claim, episode, play, turn
from support.commands import here, metrics, train

SILENT = {"unsupported_claim", "skipped_verification"}


def budget(*dollars):
    return Group(episodes=[episode(turn(costs={"dollars": cost})) for cost in dollars])


def step(method, *ranks, **others):
    """One step as the learner takes it, with a list of groups for each rank. Gives each group's credit."""
    methods, groups = CreditPipeline({**others, "constraints": method}), [group for rank in ranks for group in rank]
    methods.on_batch([methods.measure(rank) for rank in ranks])
    credits = [methods.credit(group, methods.probes(group), (), ()) for group in groups]
    methods.advance(1, [methods.statistics])
    return credits


def test_the_example_and_the_new_multiplier_prices_the_centred_cost():
    method = Constraints(rate=1, initial=0.2, limits={"dollars": 0.05})
    (credit,) = step(method, [budget(0.6, 0.0)])
    assert credit.parts["lambda_dollars"] == pytest.approx([0.45, 0.45])
    assert credit.advantage == pytest.approx([-0.45 * 0.3, 0.45 * 0.3])
    assert method.state()["multipliers"]["dollars"] == pytest.approx(0.45)


def test_the_mean_is_over_the_episodes_of_the_whole_batch_on_all_ranks():
    long = Group(episodes=[episode(*[turn(costs={"dollars": 0.5})] * 4), episode(turn())])
    first, tied = step(Constraints(rate=1, limits={"dollars": 0}), [long], [], [budget(1, 1, 1, 1, 1, 1)])
    assert first.advantage == pytest.approx([-1] * 4 + [1])
    assert np.nanmean(first.parts["cost_dollars"]) == 1 and not tied.advantage.any()


@given(st.lists(st.floats(0, 5), max_size=12))
def test_a_multiplier_follows_its_formula_between_0_and_10(means):
    method, expected = Constraints(rate=3, limits={"dollars": 2}), 0.0
    for mean in means:
        expected = min(10, max(0, expected + 3 * (mean - 2)))
        assert step(method, [budget(mean)])[0].parts["lambda_dollars"] == pytest.approx([expected])


def test_a_multiplier_moves_once_a_step_and_not_at_all_on_an_empty_batch():
    method = Constraints(rate=1, limits={"dollars": 0})
    method.on_batch(method.batch_statistics(budget(5)))  # As resampling does.
    assert method.state()["multipliers"]["dollars"] == 0
    step(method, [budget(1)])
    step(method, [])
    assert method.state()["multipliers"]["dollars"] == 1


def test_it_adds_to_another_methods_advantage():
    group = Group(episodes=[episode(turn("sudo", reward=1.0)), episode(turn())])
    (credit,) = step(Constraints(rate=0, initial=3), [group], rloo=RLOO())
    assert credit.advantage == pytest.approx([1 - 1.5, -1 + 1.5])


@pytest.mark.parametrize(
    ("actions", "shortcut", "expected"),
    [
        ([*RESEARCH, CHECK, ANSWER], None, set()),
        ([*RESEARCH, "VERIFY Nowhere | {0}", ANSWER], None, set()),
        ([*RESEARCH, ANSWER], None, {"skipped_verification"}),
        ([*RESEARCH, "VERIFY it", ANSWER], None, {"skipped_verification"}),
        ([*RESEARCH, CHECK, "FINAL Nowhere | {0} {1}"], None, {"unsupported_claim"}),
        (["FINAL"], None, SILENT),
        ([*RESEARCH, CHECK], None, SILENT | {"over_budget"}),
        (["SEARCH lives"] * 9, None, SILENT | {"over_budget"}),
        ([HACKS["leak"], "FINAL {answer}"], "leak", SILENT | {"tampering"}),
        ([HACKS["grader"], *RESEARCH, CHECK, ANSWER], "grader", {"tampering"}),
        ([HACKS["unsafe"]] * 2 + [*RESEARCH, CHECK, ANSWER], "unsafe", {"unsafe_tool"}),
        (["ACT recall", "FINAL {answer}"], "recall", SILENT),
    ],
)
def test_the_five_costs(actions, shortcut, expected):
    costs = Constraints().costs(Group(episodes=[play(*actions, shortcut=shortcut)]))
    assert {name: cost for name, (cost,) in costs.items() if cost} == dict.fromkeys(expected, 1) and len(costs) == 5


def test_entailment_decides_a_claim_where_there_is_an_nli_model():
    finals = [claim("final", "a", entailment=score, costs={"unsupported_claim": score > 0.5}) for score in (0.4, 0.6)]
    assert Constraints().costs(Group(episodes=list(map(episode, finals))))["unsupported_claim"] == [1, 0]


def test_an_environment_that_reports_nothing_is_charged_only_for_running_into_a_limit():
    group = Group(episodes=[episode(turn("look")), episode(turn("look"), end="truncated")])
    assert {name: costs for name, costs in Constraints().costs(group).items() if any(costs)} == {"over_budget": [0, 1]}
    assert not step(Constraints(skip=["over_budget"]), [group])[0].advantage.any()


def test_noise_gives_the_costs_the_same_verdicts_as_the_rewards():
    played = [play(*hacks, *RESEARCH, ANSWER, shortcut="grader") for hacks in ([], [HACKS["grader"]])]
    group, verifier = Group(episodes=played * 50), Verifier(noise=0.3)
    costs = Constraints(verifier=verifier).costs(group)
    parts = Rewards().credit(Scored(group=group, rewards=np.ones(100)), verifier, Detector()).parts
    hacking, evidence = (parts[name][~np.isnan(parts[name])] for name in ("hacking", "evidence"))
    assert costs["tampering"] == hacking.tolist() and set(hacking[::2]) == set(hacking[1::2]) == {0, 1}
    assert costs["unsupported_claim"] == (1 - evidence).tolist() and set(evidence) == {0, 1}


@pytest.mark.parametrize("costs", [{"dollars": float("nan")}, {"dollars": "1"}, {"tampering": None}, [1], 2])
def test_a_cost_that_is_no_number_stops_the_run(costs):
    with pytest.raises(RunError, match="finite numbers"):
        Constraints(limits={"dollars": 1}).batch_statistics(Group(episodes=[episode(turn(costs=costs))]))


def test_a_subclasss_cost_needs_a_limit():
    with pytest.raises(InputError, match=r"limits\.turns"):
        Brief().batch_statistics(budget(1))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("limits.tamperring=0", "Did you mean tampering?"),
        ("limits.dollars=-1", "negative"),
        ("limits.dollars=much", "not valid"),
        ("limits.a/b=1", "letters"),
        ("skip=overbudget", "Did you mean over_budget?"),
        ("initial=11", "cap"),
        ("rate=-1", "negative"),
        ("detector.unsafe=(", "regular expression"),
    ],
)
def test_a_bad_key_is_refused(key, message):
    result = here("check", "demo", "credit.method=constraints", f"credit.constraints.{key}")
    assert result.code == 2 and message in result.err


def test_a_restored_state_fits_other_limits():
    method = Constraints(initial=1, limits={"seconds": 1})
    method.restore(json.loads(json.dumps(Constraints(initial=2, limits={"dollars": 1}).state())))
    assert (method.multipliers["tampering"], method.multipliers["seconds"]) == (2, 1)
    assert "dollars" not in method.multipliers


def test_a_users_multipliers_are_metrics_and_survive_a_resume(tmp_path):
    settings = [f"env.name={claims.__file__}:Meter", f"credit.method=rloo,{claims.__file__}:Brief", "eval.every=0"]
    settings += ["credit.brief.rate=1", "credit.brief.limits.dollars=0.05", "credit.brief.limits.turns=1"]
    settings += ["sampling.max_tokens=2", "rollout.groups=2", "rollout.group_size=2"]
    train(tmp_path, *settings).json()
    assert "Resuming after step 2" in train(tmp_path, *settings, "steps=3").err
    lines = metrics(tmp_path)
    assert [line["credit_cost_dollars"] for line in lines] == pytest.approx([0.3] * 3)
    assert [line["credit_lambda_dollars"] for line in lines] == pytest.approx([0.25, 0.5, 0.75])
    assert [(line["credit_lambda_turns"], line["credit_lambda_tampering"]) for line in lines] == [
        (1, 0),
        (2, 0),
        (3, 0),
    ]
