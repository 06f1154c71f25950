"""Looking for a model's modes, from starts that do not depend on where annealing leads.

Throughout this file `v` and `h` hold features, shaped `(N, V)` and `(N, H)`.
"""

import numpy as np

from jrbm.mcmc.annealing import schedules
from jrbm.mcmc.annealing.annealer import Starts
from jrbm.mcmc.annealing.schedules import FORWARD, STAYING
from jrbm.mcmc.modes import MeanFields, mean_fields, neutral_inputs
from jrbm.model.energies import hidden_input, visible_input
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import add_bias, dot

# Enough to turn noise into one of the weights' strong patterns, and not always the strongest.
_POWER_STEPS = 4
# A search starts warm, and reaches β = 1 before its end, so that its chains can settle.
_COOLING_START = 0.2
_COOLING_STOP = 1.35
# Logits of noise run from minus this to plus this: from nearly all units off to nearly all on.
_NOISE_LOGIT = 5.0


def input_spread(params: RBM) -> Array:
    """Returns about the standard deviation of a unit's input, while the other layer is random."""
    return xp.sqrt(xp.square(params.weights).sum() / (2 * sum(params.weights.shape)))


def search_schedule(params: RBM) -> Array:
    """Returns the schedule of those chains of a search that are annealed."""
    return schedules.cooling(input_spread(params), _COOLING_START, _COOLING_STOP)


@host_or_jit(static_argnums=3)
def search_starts(seed: Array, params: RBM, rows: Array | None, num_chains: int) -> Starts:
    """Returns starts that lead to many modes, for a number of chains that is a multiple of 16.

    A quarter follow the weights' strongest patterns, both ways up and whatever the biases say,
    since a heavy mode can hide behind its biases. A quarter are random, from all off to all on.
    The other half are annealed from a high temperature. If there are `rows` of data, shaped
    `(num_chains / 2, V)`, that half starts from them, and only one in four of it is annealed.
    """
    quarter = num_chains // 4
    noise = _noise(random.fold(seed, 0), params, quarter, num_repeats=3)
    patterns = _strong_patterns(random.fold(seed, 1), params, quarter // 2)
    v = xp.concatenate([_both_ways_up(params, patterns), noise])
    is_annealed = np.arange(num_chains) >= 2 * quarter
    if rows is not None:
        v = xp.concatenate([v[: 2 * quarter], rows])
        is_annealed &= np.arange(num_chains) % 4 == 0
    return Starts(directions=np.where(is_annealed, FORWARD, STAYING).astype(np.int32), states=v)


def _both_ways_up(params: RBM, patterns: Array) -> Array:
    """Returns the states that some visible inputs lead to, and then those of their negatives."""
    return params.layer.mode(
        add_bias(xp.concatenate([patterns, -patterns]), neutral_inputs(params))
    )


def _noise(seed: Array, params: RBM, num_densities: int, num_repeats: int) -> Array:
    """Draws random visible features at densities from all off to all on, that many times over."""
    densities = np.linspace(0, 1, num_densities, dtype=params.weights.dtype)
    density: np.ndarray = np.tile(densities, num_repeats)[:, None]
    odds: np.ndarray = density / (1 - density)
    logits = np.log(odds).clip(-_NOISE_LOGIT, _NOISE_LOGIT)
    seeds = random.spawn(seed, len(logits))
    return params.layer.draw(seeds, logits + neutral_inputs(params)[None])


def _strong_patterns(seed: Array, params: RBM, count: int) -> Array:
    """Returns visible inputs, shaped `(count, V)`, from a few power iterations on the weights."""
    weights = params.weights
    centre = params.layer.mean(xp.zeros_like(params.visible_bias))[None]

    def sharpen(_: Array, inputs: Array) -> Array:
        hidden_signs = xp.sign(dot(params.layer.mode(inputs) - centre, weights))
        # A binary unit lies a half from its centre.
        return dot(hidden_signs / 2, weights.T)

    noise = random.uniform(random.spawn(seed, count), len(weights), weights.dtype) - 0.5
    return xp.loop(0, _POWER_STEPS, sharpen, noise)


@host_or_jit
def probes(params: RBM, searched: MeanFields) -> MeanFields:
    """Returns the mean fields of states that chains seldom fall into, and that are often modes.

    They are the mirror images of the best states of a search, and what single units of the
    narrower layer stand for.
    """
    count = len(searched.bounds) // 4
    best = searched.take(xp.top_k(searched.bounds, count))
    num_visible, num_hidden = params.weights.shape
    if num_hidden <= num_visible:
        of_units = _pictures_of_units(params, count)
    else:
        h = _pictures_of_units(swap_layers(params), count)
        of_units = params.layer.mode(visible_input(params, h))
    return mean_fields(params, xp.concatenate([_mirror_images(params, best.visible), of_units]))


def _mirror_images(params: RBM, v: Array) -> Array:
    """Returns the visible states that follow if each hidden unit has the opposite of its input."""
    neutral = neutral_inputs(swap_layers(params))
    h = params.hidden_layer.mean(add_bias(-hidden_input(params, v), 2 * neutral))
    return params.layer.mode(visible_input(params, h))


def _pictures_of_units(params: RBM, count: int) -> Array:
    """Returns visible states for at most `count` hidden units, those that are likeliest on alone.

    For each there is the state with that unit alone on, as in a sparse code, and the pattern of its
    weights both ways up, as in an associative memory. The first is the state with none on.
    """
    with_one_on = add_bias(params.weights.T, params.visible_bias)
    log_weights = params.hidden_bias + params.layer.total_normaliser(with_one_on)
    units = xp.top_k(log_weights, min(count, len(log_weights)))
    alone = params.layer.mode(xp.vstack([params.visible_bias, xp.rows_at(with_one_on, units)]))
    return xp.concatenate([alone, _both_ways_up(params, xp.rows_at(params.weights.T, units))])
