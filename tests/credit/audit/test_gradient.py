"""The audit's gradient measures, on made-up gradients whose signal and noise are known."""

import numpy as np
import pytest

from counterturn.credit.audit.gradient import MEASURES, Yardsticks

WEIGHTS = 400
TRUE, ASTRAY = np.eye(WEIGHTS)[:2]


def study(seed, batches=16, per_step=4):
    """True worth has noise of length 1 on a batch. GRPO adds noise of length 2, and each set of forks of length 3."""
    rng = np.random.default_rng(seed)

    def noise(length):
        return length * rng.standard_normal((batches, WEIGHTS)) / WEIGHTS**0.5

    worth = TRUE + noise(1)
    grpo = worth + noise(2)
    return Yardsticks(grpo, [worth + noise(3) for _ in range(3)], per_step), grpo, worth


@pytest.mark.parametrize("per_step", [1, 4])
def test_the_measures_find_their_true_values_and_their_intervals_hold_them(per_step):
    of_grpo, of_worth, of_biased = ((length + noise / per_step) ** -0.5 for length, noise in ((1, 5), (1, 1), (2, 1)))
    expected = {
        "worth": [(2 / 6) ** 0.5, of_worth, of_worth / of_grpo],
        "biased": [2 / (3 * 6) ** 0.5, of_biased, of_biased / of_grpo],
    }
    found = {"worth": [], "biased": []}
    for seed in range(30):
        yardsticks, _, worth = study(seed, per_step=per_step)
        found["worth"].append(yardsticks.ceiling())
        found["biased"].append(yardsticks.measure(7 * (worth + ASTRAY)))
    for name, rows in found.items():
        for measure, value in zip(MEASURES, expected[name], strict=True):
            assert np.mean([row[measure] for row in rows]) == pytest.approx(value, rel=0.03)
            assert sum(row["intervals"][measure][0] < value < row["intervals"][measure][1] for row in rows) >= 25


def test_grpo_at_any_scale_is_grpo_and_its_opposite_does_harm():
    yardsticks, grpo, _ = study(0)
    for scale in (1e-3, 1, -50):
        row = yardsticks.measure(scale * grpo)
        assert [row["grpo_cosine"], row["over_grpo"]] == pytest.approx([np.sign(scale)] * 2)


def test_what_the_batches_cannot_show_is_none():
    yardsticks, grpo, _ = study(0, batches=1)
    row = yardsticks.measure(grpo)
    assert (row["grpo_cosine"], row["agreement"], row["over_grpo"]) == (pytest.approx(1), None, None)
    assert row["intervals"] == dict.fromkeys(MEASURES)
    yardsticks, grpo, _ = study(0)
    assert yardsticks.measure(0 * grpo) == dict.fromkeys(MEASURES) | {"intervals": dict.fromkeys(MEASURES)}
