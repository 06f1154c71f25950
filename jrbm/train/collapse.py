"""Whether a trained model gives some mode far more or less mass than its data does.

A mode shows as a discrete feature that is on, or off, in it alone. So the check compares how often
each such feature is on, and off, in the data and in the model. The model's frequencies are exact
where that is affordable, and otherwise those of chains that can jump. A gap that plain Gibbs sweeps
from the data close by themselves is no collapse: the gradient sees it, and training was only short.

The check's chains are of three kinds. Plain ones take only Gibbs sweeps. Scouts start from
corrupted rows, to find modes far from the data. Jumping ones also move between the modes that the
other two kinds are in.
"""

import numpy as np
from jax.tree_util import Partial

from jrbm.exact.moments import mean_features
from jrbm.layers.standardisation import CastStates, to_features
from jrbm.model.data import Dataset
from jrbm.model.energies import hidden_means, terms_per_row
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit, suits_host
from jrbm.runtime.loops import Progress, run_loop
from jrbm.train import jumps
from jrbm.train.state import FitState

# A shorter run has had no time to make modes, and would spend as long on looking for them.
MIN_STEPS = 200

# A mode has collapsed if its mass has grown or shrunk by these factors, and by this share of the
# whole. With less, the noise of the last steps would sometimes say the same.
_GROWTH = 3
_SHRINKAGE = 5
_MIN_CHANGE = 0.08

# These samples measure a frequency to well within that share.
_NUM_ROWS = 2048
_NUM_CHAINS = 200
_NUM_SWEEPS = 40
_BURN_IN_SWEEPS = 20
# The scouts, and the plain chains that mark the modes for each jump.
_NUM_SCOUTS = 32
_NUM_ANCHORS = 64

# A sweep with a jump costs about as much as this many free energies for each chain.
_COST_OF_SWEEP = 3
# The check is a small part of a long call, so it stays in NumPy up to this many times the usual.
_HOST_LEEWAY = 8


@host_or_jit(static_argnums=3)
def has_collapsed(params: RBM, state: FitState, data: Dataset, is_exact: bool) -> Array:
    """Returns whether a mode of the model has far more or less mass than it has in `data`.

    Args:
        params: The trained model.
        state: The end of its run, which gives a seed and the guesses at the data's holes.
        data: The training rows.
        is_exact: Whether to sum the model's frequencies exactly.
    """
    seed = random.fold(state.seed, -2)
    rows = _draw_rows(seed, params, data, state.guesses)
    in_data = _frequencies(params, rows.mean(0), hidden_means(params, rows).mean(0))
    starts = rows[:_NUM_CHAINS]

    if is_exact:
        mean_v, mean_h = mean_features(params)
        in_model = _frequencies(params, mean_v, mean_h)
        if xp.is_host(in_model) and not _is_far(in_data, in_model).any():
            return np.array(False)
        in_plain_chains, _ = _frequencies_in_chains(seed, params, starts, in_data)
    else:
        scouts = jumps.scout_starts(random.fold(seed, 0), params, starts[:_NUM_SCOUTS])
        chains = xp.vstack([starts, scouts, starts])
        in_plain_chains, in_model = _frequencies_in_chains(seed, params, chains, in_data)

    stays_near_data = xp.abs(in_plain_chains - in_data) < xp.abs(in_plain_chains - in_model)
    return (_is_far(in_data, in_model) & stays_near_data).any()


def _draw_rows(seed: Array, params: RBM, data: Dataset, guesses: Array | None) -> Array:
    """Returns the features of random rows of data, with the run's last guess at each hole."""
    row_numbers = data.pick(seed, _NUM_ROWS)
    rows = data.take(row_numbers, params.weights.dtype)
    values = rows.states.values
    if guesses is not None:
        guessed = xp.rows_at(guesses, row_numbers).astype(values.dtype)
        values = xp.where(rows.observed, values, guessed)
    return to_features(params.layer, CastStates(values, rows.states.residue))


def _frequencies(params: RBM, mean_v: Array, mean_h: Array) -> Array:
    """Returns how often each discrete feature of both layers is on, and then how often off."""
    layouts = [params.layer.layout, params.hidden_layer.layout]
    is_discrete = np.concatenate([~layout.spread(layout.real) for layout in layouts])
    on = xp.concatenate([mean_v, mean_h])[np.flatnonzero(is_discrete)]
    return xp.concatenate([on, 1 - on])


def _is_far(in_data: Array, in_model: Array) -> Array:
    """Returns which of the model's frequencies are so far from the data's as to show a collapse."""
    has_grown = in_model > _GROWTH * in_data
    has_shrunk = _SHRINKAGE * in_model < in_data
    return (has_grown | has_shrunk) & (xp.abs(in_model - in_data) > _MIN_CHANGE)


def _frequencies_in_chains(seed: Array, params: RBM, v: Array, like: Array) -> Array:
    """Runs chains from `v`, and returns two rows of frequencies, each shaped as `like`.

    `v` holds plain chains, whose frequencies are the first row. They may be followed by scouts and
    then by chains that jump, whose frequencies are the second.
    """
    chain_seeds = random.spawn(random.fold(seed, 1), len(v))
    step = Partial(_sweep_and_count, params, chain_seeds)
    terms_per_sweep = _COST_OF_SWEEP * len(v) * terms_per_row(params)
    on_host = suits_host(terms_per_sweep, _NUM_SWEEPS, _HOST_LEEWAY)
    zeros = 0 * xp.stack([like, like])
    no_bar = Progress("", 0, False)
    _, frequencies = run_loop(step, (v, zeros), _NUM_SWEEPS, no_bar, on_host)
    return frequencies


def _sweep_and_count(
    params: RBM, seeds: Array, index: Array, carry: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Takes the sweep numbered `index`. After the burn-in, it adds to the mean frequencies."""
    v, mean_frequencies = carry
    plain = slice(_NUM_CHAINS)
    scouts = slice(_NUM_CHAINS, -_NUM_CHAINS)
    jumping = slice(-_NUM_CHAINS, None)

    jump = None
    if len(v) > _NUM_CHAINS:
        # The scouts mark the modes, with the plain chains in turn.
        in_turn = (index * _NUM_ANCHORS + np.arange(_NUM_ANCHORS, dtype=np.int32)) % _NUM_CHAINS
        jump = jumps.Jump(xp.concatenate([v[in_turn], v[scouts]]), jumping)
    v, h = jumps.sweep(random.fold(seeds, index), params, v, jump)

    frequencies = xp.stack(
        [_frequencies(params, v[group].mean(0), h[group].mean(0)) for group in (plain, jumping)]
    )
    counted = xp.where(index >= _BURN_IN_SWEEPS, frequencies, 0)
    return v, mean_frequencies + counted / (_NUM_SWEEPS - _BURN_IN_SWEEPS)
