"""The statistics of a study, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from feeler.evaluation.statistics import compute_bootstrap_interval, compute_interquartile_mean, find_first_crossing


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=12))
def test_interquartile_mean_matches_trimmed_mean_of_four_copies(values):
    assert compute_interquartile_mean(np.array(values)) == pytest.approx(stats.trim_mean(4 * values, 0.25), abs=1e-9)


@pytest.mark.parametrize("statistic", [np.mean, compute_interquartile_mean])
def test_bootstrap_interval_matches_scipy(statistic):
    values = np.random.default_rng(0).lognormal(size=20)
    reference = stats.bootstrap([values], statistic, method="percentile", rng=np.random.default_rng(1))
    expected = stats.t.interval(0.95, 19, statistic(values), reference.standard_error * (20 / 19) ** 0.5)
    assert compute_bootstrap_interval(values, statistic) == pytest.approx(expected, rel=0.03)


def test_single_value_has_no_bootstrap_interval():
    assert compute_bootstrap_interval(np.ones(1), np.mean) is None


def test_bootstrap_coverage_is_95_percent_with_three_seeds():
    samples = np.random.default_rng(0).normal(size=(300, 3))
    low, high = np.transpose([compute_bootstrap_interval(sample, compute_interquartile_mean) for sample in samples])
    assert 0.92 < np.mean((low < 0) & (high > 0)) < 0.99


@pytest.mark.parametrize(("threshold", "expected_steps"), [(-5, 10), (1, 15), (2, 20), (3, 70), (5, np.inf)])
def test_first_crossing_interpolates_curve(threshold, expected_steps):
    assert find_first_crossing(np.array([10, 20, 40, 80]), np.array([0.0, 2, 0, 4]), threshold) == expected_steps
