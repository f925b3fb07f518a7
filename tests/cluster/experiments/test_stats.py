"""Intervals over seeds in several strata."""

import numpy as np
import pytest
from scipy import stats

from counterturn.cluster.experiments.stats import Sample, difference, mean


def test_a_groups_interval_does_not_shrink_when_strata_repeat_each_seeds_luck():
    luck, seeds = np.random.default_rng(0).normal(size=5), (1, 2, 3, 4, 5)
    estimate = mean([Sample(luck + level, seeds) for level in (-1, 0, 1)])
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(luck, 0).confidence_interval(), rel=1e-9)


def test_two_paired_strata_give_welchs_test_of_their_differences():
    group, baseline = np.random.default_rng(0).normal(size=(2, 2, 4))
    estimate = difference(*([Sample(stratum, (1, 2, 3, 4)) for stratum in side] for side in (group, baseline)))
    first, second = (group - baseline) / 2
    reference = stats.ttest_ind(first, -second, equal_var=False)
    expected = (*reference.confidence_interval(), reference.pvalue)
    assert (estimate.low, estimate.high, estimate.p) == pytest.approx(expected, rel=1e-9)
