"""Resampling, which spends the later sweeps on the chains that have gained the most weight.

Without it the variance of an estimate grows exponentially with that of the log weights. With it, it
grows about linearly. Copies of one chain are a family, and only families are independent.
"""

import jax
import numpy as np

from jrbm.mcmc.path import Chains
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, softmax

# Above this share of effective chains, the copying would add more noise than it removes.
_LEAST_EFFECTIVE_SHARE = 0.6


def log_weights(chains: Chains) -> Array:
    return chains.gains.sum(1) + chains.credit


@host_or_jit
def resample(chains: Chains, number: Array) -> Chains:
    """Systematic resampling of the forward chains, which are the last, if their weights are uneven.

    Each place keeps its seed, so copies part at once.
    """
    is_forward, own = chains.schedule[:, 0] == 0, np.arange(len(chains.family), dtype=np.int32)
    logs = xp.where(is_forward, log_weights(chains), -np.inf)
    weights, count = xp.exp(logs - logs.max()), is_forward.sum(dtype=logs.dtype)
    ends = dot((own[None] <= own[:, None]).astype(logs.dtype), weights)
    coin = random.uniform(random.fold(chains.seeds[0], -1 - number), 1, logs.dtype)
    marks = (own.astype(logs.dtype) - (len(own) - count) + coin) / count * ends[-1]
    parents = xp.minimum((ends[None] < marks[:, None]).sum(1), len(own) - 1)

    is_due = xp.square(ends[-1]) < _LEAST_EFFECTIVE_SHARE * count * dot(weights, weights)
    level = logs.max() + xp.log(ends[-1] / count)
    copied = is_forward & is_due
    credit = xp.where(copied, level - chains.gains.sum(1)[parents], chains.credit)
    moved = jax.tree.map(lambda field: field[xp.where(copied, parents, own)], chains)
    return moved._replace(seeds=chains.seeds, credit=credit)


def family_shares(log_weights: Array, family: Array) -> Array:
    """The share of the weight that descends from each first chain, numbered from 0."""
    members = family[None] == np.arange(len(family))[:, None]
    return dot(members.astype(log_weights.dtype), softmax(log_weights))
