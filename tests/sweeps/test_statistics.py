import numpy as np
import pytest
from scipy import stats

from robustkit.sweeps.statistics import compute_paired_interval


def test_single_seed_interval_equals_paired_t_interval():
    differences = np.random.default_rng(0).choice([-1.0, 0, 0, 1, 1], (1, 2000))
    assert compute_paired_interval(differences) == pytest.approx(
        stats.ttest_1samp(differences[0], 0).confidence_interval(), abs=1e-4
    )
    lower_bound, upper_bound = compute_paired_interval(np.zeros((1, 100)))
    assert lower_bound < 0 < upper_bound


def test_interval_covers_variance_between_seeds():
    rng = np.random.default_rng(0)
    simulations = (rng.normal(0, 0.05, (3, 1)) + rng.normal(0, 0.3, (3, 500)) for _ in range(300))
    assert (
        np.mean(
            [lower_bound < 0 < upper_bound for lower_bound, upper_bound in map(compute_paired_interval, simulations)]
        )
        > 0.92
    )
