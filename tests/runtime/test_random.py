import jax
import numpy as np
from scipy.stats import kstest

from jrbm.runtime import random

KEY = jax.random.key(0)


def test_uniforms_are_independent_across_chains_steps_and_units():
    seeds = random.spawn(random.seed_from(KEY), 128)
    u = np.float64([random.uniform(random.fold(seeds, step), 128, float) for step in range(64)])
    assert kstest(u.ravel(), "uniform").pvalue > 1e-3
    # Any correlation at any lag shows as a peak in the spectrum, whose entries are exponential.
    power = 12 * abs(np.fft.rfftn(u - 0.5)) ** 2 / u.size
    assert power.max() < np.log(power.size) + 7


def test_weighted_draws_keep_rare_entries_and_skip_zeros():
    weights = np.float32([0, 3, 0, 0, 1e-3, 1, 0])
    picks = random.descend(random.sum_tree(weights), random.spawn(random.seed_from(KEY), 1_000_000))
    counts, expected = np.bincount(picks, minlength=7), 1e6 * weights / weights.sum()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()
