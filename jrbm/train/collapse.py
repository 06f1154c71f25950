"""Whether a trained model gives some mode far more or less mass than its data does.

A mode shows as a discrete feature that is on, or off, in it alone. The model's means are exact
where that is affordable, and otherwise those of chains that can jump. A gap that plain Gibbs sweeps
from the data close by themselves is no collapse: the gradient sees it, and training was only short.
"""

from functools import partial
from typing import Any

import numpy as np
from jax.tree_util import Partial

from jrbm.exact.partition import mean_features
from jrbm.layers.standardisation import CastStates, to_features
from jrbm.mcmc import tempered
from jrbm.model.data import Dataset
from jrbm.model.energies import hidden_input, hidden_means, terms_per_row
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit, suits_host
from jrbm.runtime.loops import Progress, run_loop
from jrbm.train.pcd import jump, scout_starts
from jrbm.train.state import FitState

# A shorter run has had no time to make modes, and would spend as long on looking for them.
LEAST_STEPS = 200
_NUM_ROWS, _NUM_CHAINS, _NUM_SCOUTS, _NUM_ANCHORS, _NUM_SWEEPS = 2048, 200, 32, 64, 40
# A mode has collapsed if its mass has grown or shrunk so many times, and by this share of the
# whole. With less, the noise of the last steps would sometimes say the same.
_GAIN, _LOSS, _LEAST_CHANGE = 3, 5, 0.08
_LEEWAY = 8


def _shares(params: RBM, v: Array, h: Array) -> Array:
    """From mean features: how often each discrete one is on, and how often off."""
    layouts = params.layer.layout, params.hidden_layer.layout
    is_discrete = np.concatenate([~layout.spread(layout.real) for layout in layouts])
    on = xp.concatenate([v, h])[np.flatnonzero(is_discrete)]
    return xp.concatenate([on, 1 - on])


def _shares_of_rows(params: RBM, v: Array) -> Array:
    return _shares(params, v.mean(0), hidden_means(params, v).mean(0))


def _advance(
    params: RBM, seeds: Array, turn: Array, carry: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Moves plain chains, then any scouts and jumping chains. Later turns are averaged."""
    (v, means), seeds, revise = carry, random.fold(seeds, turn), None
    if len(v) > _NUM_CHAINS:
        # The scouts, and plain chains in turn, mark the modes.
        plain = (turn * _NUM_ANCHORS + np.arange(_NUM_ANCHORS, dtype=np.int32)) % _NUM_CHAINS
        anchors = hidden_input(params, xp.concatenate([v[plain], v[_NUM_CHAINS:-_NUM_CHAINS]]))
        revise = partial(jump, params, anchors, len(v) - _NUM_CHAINS, len(v), seeds)
    v, h, *_ = tempered.sweep(seeds, params, v, revise=revise)
    ends = slice(_NUM_CHAINS), slice(-_NUM_CHAINS, None)
    own = xp.stack([_shares(params, v[part].mean(0), h[part].mean(0)) for part in ends])
    return v, means + (turn >= _NUM_SWEEPS // 2).astype(own.dtype) * own / (_NUM_SWEEPS // 2)


def _shares_of_chains(seed: Array, params: RBM, start: Array, like: Array) -> Array:
    """Those of the first chains and of the last."""
    step = Partial(_advance, params, random.spawn(random.fold(seed, 1), len(start)))
    on_host = suits_host(3 * len(start) * terms_per_row(params), _NUM_SWEEPS, _LEEWAY)
    return run_loop(
        step, (start, xp.stack([0 * like] * 2)), _NUM_SWEEPS, Progress("", 0, False), on_host
    )[1]


def _is_far(data: Array, model: Array) -> Array:
    return (abs(model - data) > _LEAST_CHANGE) & ((model > _GAIN * data) | (_LOSS * model < data))


@host_or_jit(static_argnums=4)
def has_collapsed(params: RBM, state: FitState, data: Dataset, is_exact: bool) -> Any:
    seed, layer = random.fold(state.seed, -2), params.layer
    index = data.pick(seed, _NUM_ROWS)
    (values, residue), observed = data.take(index, params.weights.dtype)
    if observed is not None:
        values = xp.where(observed, values, xp.rows_at(state.guesses, index).astype(values.dtype))
    rows = to_features(layer, CastStates(values, residue))
    in_data, start = _shares_of_rows(params, rows), rows[:_NUM_CHAINS]
    if is_exact:
        in_model = _shares(params, *mean_features(params))
        if xp.is_host(in_model) and not _is_far(in_data, in_model).any():
            return np.False_
        reached = _shares_of_chains(seed, params, start, in_data)[0]
    else:
        scouts = scout_starts(random.fold(seed, 0), params, start[:_NUM_SCOUTS])
        reached, in_model = _shares_of_chains(
            seed, params, xp.vstack([start, scouts, start]), in_data
        )
    is_stuck = abs(reached - in_data) < abs(reached - in_model)
    return (_is_far(in_data, in_model) & is_stuck).any()
