import jax
import numpy as np
import pytest
from scipy.special import softmax

from jrbm.mcmc.annealing.particles import systematic_ancestors
from jrbm.runtime import random
from jrbm.runtime.closures import largest_array

SEED = np.uint32([1, 2])


@pytest.mark.parametrize("count", [1, 7, 100_000])
@pytest.mark.parametrize("spread", [0, 1, 30])
def test_each_chain_is_copied_as_often_as_its_share_to_within_one(count, spread):
    shares = softmax(spread * np.random.default_rng(0).normal(size=count))
    copies = np.bincount(systematic_ancestors(SEED, np.float32(shares)), minlength=count)
    assert copies.sum() == count
    assert abs(copies - count * shares).max() < 1.1


def test_resampling_is_unbiased():
    shares = np.float32([0.05, 0, 0.6, 0.35])
    ancestors = [systematic_ancestors(seed, shares) for seed in random.spawn(SEED, 2000)]
    assert abs(np.bincount(np.ravel(ancestors)) / 8000 - shares).max() < 0.01


def test_resampling_holds_no_table_of_pairs():
    program = jax.make_jaxpr(systematic_ancestors)(SEED, np.ones(100_000, np.float32))
    assert largest_array(program.jaxpr) <= 200_000
