"""Intervals over seeds in several strata."""

import numpy as np
import pytest
from scipy import stats

from counterturn.cluster.experiments.stats import Sample, mean


def test_a_groups_interval_does_not_shrink_when_strata_repeat_each_seeds_luck():
    luck, seeds = np.random.default_rng(0).normal(size=5), (1, 2, 3, 4, 5)
    own = mean([Sample(luck + level, seeds) for level in (-1, 0, 1)])
    assert (own.low, own.high) == pytest.approx(stats.ttest_1samp(luck, 0).confidence_interval(), rel=0.03)
