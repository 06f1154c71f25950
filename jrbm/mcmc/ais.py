"""Annealed importance sampling, as in Salakhutdinov and Murray (2008).

Chains are drawn from a base of independent units, and pass through the tempered models `p_β` as β
rises from 0 to 1. With `p*` for an unnormalised probability, a chain's log weight is

    log Z_base + Σ_t log p*_β(t+1)(v_t) - log p*_β(t)(v_t)

where `v_(t+1)` is one Gibbs sweep from `v_t` at `β(t+1)`. The weight's expectation is Z.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.layers.standardisation import to_states
from jrbm.mcmc import tempered
from jrbm.mcmc.importance import with_gradient
from jrbm.model.checks import check_params, check_room
from jrbm.model.energies import terms_per_row
from jrbm.model.rbm import RBM
from jrbm.runtime import meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete, to_host
from jrbm.runtime.checks import check_count, nan_unless
from jrbm.runtime.compiling import suits_host, to_device
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.maths import ROUNDING
from jrbm.runtime.public import public_function

# A step makes two draws and one change of weight, each about one pass through the weights.
_PASSES_PER_STEP = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AISResult:
    """What `ais` returns.

    Attributes:
        log_weights: One for each chain. The mean of their exponentials is unbiased for Z, so
            their logmeanexp estimates log Z, and is too low on average.
        visible: The last state of each chain. With the weights, they are a sample of the model.
    """

    log_weights: Array
    visible: Array


@public_function
def ais(
    key: jax.Array,
    params: RBM,
    *,
    num_chains: int,
    betas: ArrayLike,
    base_logits: ArrayLike | None = None,
    progress: bool | None = None,
) -> AISResult:
    """Runs textbook annealed importance sampling, from independent units to the model.

    At inverse temperature β the log weight of `v` is
    `base(v) + ((1 - β)·base_logits + β·b)·φ(v) + Σ normaliser(β·(c + φ(v)·W))`. For binary units
    the features `φ(v)` are `v` itself, the layer's own term `base(v)` is 0, and the normaliser is
    softplus. Each step adds the change in that to a chain's weight, and then takes one Gibbs sweep.
    The result does not say when it is wrong: `estimate_log_partition` does, and needs no tuning.

    The gradient of the weights' logmeanexp is a consistent estimate of the gradient of log Z.

    Args:
        key: A JAX random key.
        params: The model, of any size.
        num_chains: The number of independent chains.
        betas: Inverse temperatures that rise from 0 to 1.
        base_logits: The visible biases at β = 0. Those that `init` fits to the data are far
            better than the default, which is 0.
        progress: As in `log_partition`.

    Returns:
        The log weights, shaped `(num_chains,)`, and the last states, `(num_chains, columns)`.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> result = jrbm.ais(jax.random.key(0), model, num_chains=9000, betas=[0, 0.3, 0.6, 1])
        >>> print(f"{jax.nn.logsumexp(result.log_weights, b=1 / 9000):.0f}")
        4
    """
    seed = random.seed_from(key)
    params = check_params(params)
    num_chains = check_count(num_chains, "num_chains")
    check_room(params, num_chains, "num_chains")
    betas = _check_betas(betas, params.weights.dtype)
    base_logits = _check_base_logits(base_logits, params)

    # The chains see no gradient and no infinite bias. `with_gradient` adds the gradient at the end.
    model = tempered.as_constant(params)
    base_model = tempered.as_constant(params.replace(visible_bias=base_logits))
    base_logits = base_model.visible_bias
    seeds = random.spawn(seed, num_chains)
    start_logits = xp.broadcast_to(base_logits, (num_chains, len(base_logits)))
    v = model.layer.draw(random.fold(seeds, 0), start_logits)
    zeros = xp.zeros_like(v[:, 0])
    chains = _Chains(visible=v, gain=zeros, lost_to_rounding=zeros)

    step = Partial(_step, seeds, model, base_logits, xp.stop_gradient(betas))
    num_steps = len(betas) - 1
    terms_per_step = _PASSES_PER_STEP * num_chains * terms_per_row(model)
    # A small run is over in NumPy before a program for it would be compiled.
    on_host = suits_host(terms_per_step, len(betas))
    with Progress("Annealing", num_steps, progress) as bar:
        chains = run_loop(step, chains, num_steps, bar, on_host)

    log_weights = _base_log_z(model, base_logits) + chains.gain
    return AISResult(
        log_weights=with_gradient(log_weights, params, chains.visible),
        visible=to_device(to_states(model.layer, chains.visible)),
    )


class _Chains(NamedTuple):
    """The state of all chains between two steps.

    Attributes:
        visible: The features of their states, shaped `(chains, V)`.
        gain: The log weight that each has gained so far.
        lost_to_rounding: What the last addition to `gain` rounded away. The next one adds it back,
            as in Kahan summation, since a long run adds very many small terms to a large one.
    """

    visible: Array
    gain: Array
    lost_to_rounding: Array


def _step(
    seeds: Array, params: RBM, base_logits: Array, betas: Array, index: Array, chains: _Chains
) -> _Chains:
    """Moves the chains from `betas[index]` to the next β."""
    before = tempered.between(betas[index], base_logits)
    after = tempered.between(betas[index + 1], base_logits)
    moved = tempered.sweep(random.fold(seeds, index + 1), params, chains.visible, after)
    # The weight belongs to the state before the move.
    increment = tempered.gain_of_visible(params, chains.visible, moved.hidden_input, before, after)
    increment = increment + chains.lost_to_rounding
    gain = chains.gain + increment
    lost_to_rounding = increment - (gain - chains.gain)
    return _Chains(moved.visible, gain, lost_to_rounding)


def _base_log_z(params: RBM, base_logits: Array) -> Array:
    """Returns log Z at β = 0, where all units are independent and hidden ones have no input."""
    visible = params.layer.normaliser(base_logits)
    hidden = params.hidden_layer.normaliser(xp.zeros_like(params.hidden_bias))
    return visible.sum() + hidden.sum()


def _check_betas(betas: ArrayLike, dtype: np.dtype) -> Array:
    """Returns `betas` in `dtype`, with ends of exactly 0 and 1. Bad traced ones become NaN."""
    array = to_host(meshes.replicated(as_array(betas, "betas")))
    remedy = "For example, use jnp.linspace(0, 1, 1000)."
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(f"betas has shape {array.shape}, but must list two or more. {remedy}")
    # Concrete values are checked before a cast could round a fault away.
    is_concrete = xp.is_host(array)
    values = array.astype(float if is_concrete else dtype)
    has_right_ends = (xp.abs(values[0]) <= ROUNDING) & (xp.abs(values[-1] - 1) <= ROUNDING)
    is_valid = has_right_ends & (values[1:] >= values[:-1]).all()
    if is_concrete and not is_valid:
        raise ValueError(
            f"betas must rise from 0 to 1 and never fall, but start at {values[0]:g}, end at "
            f"{values[-1]:g} and have a least step of {np.diff(values).min():g}. {remedy}"
        )
    inner = xp.clip(array[1:-1].astype(dtype), 0, 1)
    with_exact_ends = xp.pad(inner, 1, constant_values=(0, 1))
    return nan_unless(is_valid, with_exact_ends)


def _check_base_logits(base_logits: ArrayLike | None, params: RBM) -> Array:
    """Returns the visible biases at β = 0, in the model's dtype. Bad traced ones become NaN."""
    is_never_on = xp.isneginf(params.visible_bias)
    if base_logits is None:
        logits = xp.zeros_like(params.visible_bias)
    else:
        array = to_host(meshes.replicated(as_array(base_logits, "base_logits")))
        _refuse_bad_base_logits(array, params)
        logits = array.astype(params.weights.dtype)
        is_valid = xp.isfinite(logits) | (xp.isneginf(logits) & is_never_on)
        logits = nan_unless(is_valid.all(), logits)
    # A unit that is never on stays off from the start, or almost every weight would be zero.
    return xp.where(is_never_on, -np.inf, logits)


def _refuse_bad_base_logits(logits: Array, params: RBM) -> None:
    """Raises if the shape is wrong, or if concrete logits rule out a state of the model."""
    if logits.shape != params.visible_bias.shape:
        raise ValueError(
            f"base_logits has shape {logits.shape}, but needs one logit for each visible feature: "
            f"{params.visible_bias.shape}."
        )
    values = concrete(logits)
    if values is None:
        return
    bias = concrete(params.visible_bias)
    # A logit of -inf is right only for a unit that is never on, which a traced bias may hide.
    may_be_never_on = True if bias is None else np.isneginf(bias)
    is_valid = np.isfinite(values) | (np.isneginf(values) & may_be_never_on)
    if not is_valid.all():
        raise ValueError(
            "base_logits holds NaN or infinity, but the base must reach every state of the "
            "model. Clip means to [0.001, 0.999] before taking their logits."
        )
