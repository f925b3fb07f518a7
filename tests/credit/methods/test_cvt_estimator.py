"""PCCC's estimate on really played branches of a game whose effects are known exactly."""

import numpy as np
import pytest

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.methods.cvt.estimator import continuation_ratios, effect
from counterturn.credit.methods.cvt.interventions import perturbed
from counterturn.credit.methods.cvt.pccc import PCCC
from counterturn.envs.core.episode import Turn
from counterturn.envs.hosting.plugins import Plugin

from support.vault import play, value


def wrong(history, step):
    """Takes thinking for the decisive step, and the note for harmful."""
    return 0.95 if step.startswith("THINK ") else 0.2 if step.startswith("READ note -> Key=3") else 0.5


def good(history, step):
    if step.startswith("FINAL"):
        return float(step.endswith("3"))
    return value("", 0) if step == "No step." and history.startswith("Turn 1") else value(history + step, 1)


def uneven(history, step):
    return 1.0 if "note" in step else 0.05 if "THINK" in step else 0.2


def truth(episode, number, intervention):
    seen = episode.turns[0].observation[0]["content"]
    kept = float(episode.success) if number == 2 else value(seen, 1)
    changed = {"deletion": value(seen, number), "evidence": value("", 1), "perturbation": value(perturbed(seen), 1)}
    return kept - changed.get(intervention, kept)


def estimates(tiny, groups, outcome, faults=0.0, **keys):
    """Rows of group, first action, turn, intervention, Δ̂, the truth and the scores. Then the groups."""
    pccc = PCCC(**{"outcome_model": "given", "selection_model": "given", "budget": 1.5} | keys)
    method = Plugin("cvt", {"nli": "", "pccc": pccc})
    played, _ = play(tiny, method, groups, {"outcome": outcome, "selection": uneven}, faults=faults)
    rows = []
    for group in played:
        methods = CreditPipeline.build({"own": method})
        parts = methods.credit(group, methods.probes(group), (), ()).parts
        turns = [(episode, number) for episode in group.episodes for number in range(3)]
        rows += [
            (group.id, episode.turns[0].message["content"], number, name, found, truth(episode, number, name), scores)
            for name in pccc.interventions
            for (episode, number), found in zip(turns, parts[f"pccc_{name}"], strict=True)
            if not np.isnan(found)
            for scores in [episode.turns[number].scores]
        ]
    return rows, played


def bias(rows, estimate=lambda row: row[4]):
    """The mean error, and its standard error over the groups, which are independent of each other."""
    errors, groups = np.array([estimate(row) - row[5] for row in rows]), [row[0] for row in rows]
    return errors.mean(), np.sqrt((np.bincount(groups, errors - errors.mean()) ** 2).sum()) / len(rows)


def cells(rows):
    keys = sorted({row[1:4] for row in rows})
    return {key: [row for row in rows if row[1:4] == key] for key in keys}


@pytest.fixture(scope="module")
def misled(tiny):
    return estimates(tiny, 400, wrong)[0]


@pytest.mark.slow
def test_the_paired_estimate_is_right_with_a_wrong_model_and_uneven_selection(misled):
    q = [row[6]["q"] for row in misled]
    assert 0.05 <= min(q) < max(q) / 3
    assert len(cells(misled)) == 2 * (4 + 2 + 2)
    for key, rows in cells(misled).items():
        error, spread = bias(rows)
        assert abs(error) <= 3 * spread + 1e-9 and spread < 0.08, key


@pytest.mark.parametrize("uncorrected", ["model alone", "no weights"])
def test_the_uncorrected_estimate_is_biased(misled, uncorrected):
    def estimate(row):
        scores = row[6] | {"q": 1.0}
        if uncorrected == "model alone":
            scores = {key: value for key, value in scores.items() if not key.startswith("y_")}
        return effect(scores, row[3])

    for key in [("READ note", 0, "deletion"), ("READ note", 0, "evidence"), ("READ note", 1, "deletion")]:
        error, spread = bias(cells(misled)[key], estimate)
        assert abs(error) > max(0.25, 6 * spread)


def test_a_needless_step_gets_about_nothing_and_the_decisive_one_the_most(misled):
    read, think, answer = (
        np.mean([row[4] for row in misled if row[1:3] == ("READ note", number)]) for number in range(3)
    )
    assert abs(think) < 0.1 and read > 0.3 > max(think, answer) + 0.15


def test_a_good_outcome_model_lowers_the_variance(tiny, misled):
    guided, _ = estimates(tiny, 100, good)
    errors = [np.mean([(row[4] - row[5]) ** 2 for row in rows if row[0] < 100]) for rows in (guided, misled)]
    assert errors[0] < errors[1] / 2


@pytest.mark.slow
def test_failed_branches_do_not_pull_the_estimate_toward_the_model(tiny):
    rows, groups = estimates(tiny, 200, wrong, faults=0.2, interventions=["deletion"], budget=1.0)
    ends = [branch.end for group in groups for episode in group.episodes for branch in episode.branches]
    assert 0.15 < ends.count("failed") / len(ends) < 0.25
    thoughts = [row for row in rows if row[2] == 1]
    (error, spread), (naive, _) = bias(thoughts), bias(thoughts, lambda row: effect(row[6] | {"survival": 1}, row[3]))
    assert abs(error) < 3 * spread < naive


@pytest.mark.slow
def test_the_continuation_ratio_turns_the_episode_into_one_of_the_frozen_policy(tiny):
    rows, groups = estimates(tiny, 200, wrong, paired=False, interventions=["deletion"], budget=1.0)
    assert {
        branch.origin["label"] for group in groups for episode in group.episodes for branch in episode.branches
    } == {"deletion"}
    read = cells(rows)["READ note", 0, "deletion"]
    assert sorted({round(row[6]["rho"], 4) for row in read}) == pytest.approx([0.1 / 0.3, 0.9 / 0.7], abs=1e-4)
    (error, spread), (naive, _) = bias(read), bias(read, lambda row: effect(row[6] | {"rho": 1}, row[3]))
    assert abs(error) < 3 * spread < abs(naive)


def test_the_ratio_is_of_the_later_actions_and_is_clipped():
    turns = [Turn(message={}, logprobs=logprobs) for logprobs in ([-9.0], [-1.0, -1.0], [-900.0], [-1.0])]
    frozen = [[-1.0], [-900.0, -1.0], [-1.0], [-1.5]]
    assert continuation_ratios(turns, frozen, 5) == pytest.approx([np.exp(-0.5), 5, np.exp(-0.5), 1])


def test_the_worked_examples():
    model = {"m_kept": 0.7, "m_deletion": 0.4, "q": 0.5, "y": 1.0}
    replayed = {"y_deletion": np.mean([0, 1, 0, 0])}
    assert effect(model | {"rho": 0.8} | replayed, "deletion") == pytest.approx(0.84)
    assert effect(model | {"rho": 0.8}, "deletion") == pytest.approx(0.54)
    assert effect(model | replayed | {"y_kept": np.mean([1, 1, 1, 0])}, "deletion") == pytest.approx(0.7)
    assert effect(model, "deletion") == pytest.approx(0.3)
    assert np.isnan(effect(model, "evidence"))
