"""Annealed importance sampling, as in Salakhutdinov and Murray (2008)."""

import dataclasses

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.layers.standardisation import to_states
from jrbm.mcmc import tempered
from jrbm.model.centring import with_finite_biases
from jrbm.model.checks import check_params, check_room
from jrbm.model.energies import log_weight, terms_per_row
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, public_function, suits_host
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.maths import ROUNDING


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AISResult:
    """What `ais` returns.

    Attributes:
        log_weights: One for each chain. The mean of their exponentials is unbiased for Z, so
            their logmeanexp estimates log Z, and is too low on average.
        visible: The last state of each chain. With the weights, they are a sample of the model.
    """

    log_weights: jax.Array
    visible: jax.Array


@host_or_jit
def with_gradient(log_weights: Array, params: RBM, v: Array) -> Array:
    """Gives each log weight the derivative of `-F` at its chain's last state.

    The gradient of their logmeanexp is then the importance-weighted moments. Differentiating the
    chains themselves would ignore how the parameters move the draws, and never converge.
    """
    at_end = log_weight(params, xp.stop_gradient(v))
    change = xp.where(xp.isneginf(at_end), 0, at_end - xp.stop_gradient(at_end))
    return xp.stop_gradient(log_weights) + change


def _check_betas(betas: ArrayLike, dtype: np.dtype) -> Array:
    array = to_host(as_array(betas, "betas"))
    remedy = "For example, use jnp.linspace(0, 1, 1000)."
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(f"betas has shape {array.shape}, but must list two or more. {remedy}")
    values = concrete(array)
    path = array if values is None else values.astype(float)
    valid = (
        (abs(path[0]) <= ROUNDING) & (abs(path[-1] - 1) <= ROUNDING) & (path[1:] >= path[:-1]).all()
    )
    if values is not None and not valid:
        raise ValueError(
            f"betas must rise from 0 to 1 and never fall, but start at {path[0]:g}, end at "
            f"{path[-1]:g} and have a least step of {np.diff(path).min():g}. {remedy}"
        )
    return nan_unless(
        valid, xp.pad(xp.clip(array[1:-1].astype(dtype), 0, 1), 1, constant_values=(0, 1))
    )


def _check_base(base_logits: ArrayLike | None, params: RBM) -> Array:
    if base_logits is None:
        return xp.zeros_like(params.visible_bias)
    array = to_host(as_array(base_logits, "base_logits"))
    if array.shape != params.visible_bias.shape:
        raise ValueError(
            f"base_logits has shape {array.shape}, but needs one logit for each visible feature: "
            f"{params.visible_bias.shape}."
        )
    values, bias = concrete(array), concrete(params.visible_bias)
    if values is not None:
        may_be_off = True if bias is None else np.isneginf(bias)
        if not (np.isfinite(values) | (np.isneginf(values) & may_be_off)).all():
            raise ValueError(
                "base_logits holds NaN or infinity, but the base must reach every state of the "
                "model. Clip means to [0.001, 0.999] before taking their logits."
            )
    base = array.astype(params.weights.dtype)
    valid = xp.isfinite(base) | (xp.isneginf(base) & xp.isneginf(params.visible_bias))
    return nan_unless(valid.all(), base)


def _step(
    seeds: Array,
    params: RBM,
    base: Array,
    betas: Array,
    index: Array,
    carry: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array]:
    v, log_weights, rounding = carry
    before, after = (tempered.between(betas[index + turn], base) for turn in (0, 1))
    moved = tempered.sweep(random.fold(seeds, index + 1), params, v, after)
    # The weight belongs to the state before the move.
    gain = tempered.gain_of_visible(params, v, moved.hidden_input, before, after) + rounding
    total = log_weights + gain
    return moved.visible, total, gain - (total - log_weights)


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
    """Textbook annealed importance sampling, from independent units to the model.

    At inverse temperature β the log weight of `v` is
    `base(v) + ((1 - β)·base_logits + β·b)·φ(v) + Σ normaliser(β·(c + φ(v)·W))`. Each step adds
    the change in that to a chain's weight, and then takes one Gibbs sweep. The result does not say
    when it is wrong: `estimate_log_partition` does, and needs no tuning.

    The gradient of the weights' logmeanexp is a consistent estimate of the gradient of log Z.

    Args:
        key: A JAX random key.
        params: The model, of any size.
        num_chains: The number of independent chains.
        betas: Inverse temperatures that rise from 0 to 1.
        base_logits: The visible biases at β = 0. Those that `init` fits to the data are far
            better than the default, which is 0.
        progress: As in `log_partition`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> result = jrbm.ais(jax.random.key(0), model, num_chains=9000, betas=[0, 0.3, 0.6, 1])
        >>> print(f"{jax.nn.logsumexp(result.log_weights, b=1 / 9000):.0f}")
        4
    """
    seed, params = random.seed_from(key), check_params(params)
    check_room(params, num_chains := checks.check_count(num_chains, "num_chains"), "num_chains")
    seeds = random.spawn(seed, num_chains)
    betas, base = _check_betas(betas, params.weights.dtype), _check_base(base_logits, params)
    # A unit that is never on stays off from the start, or almost every weight would be zero.
    base = xp.where(xp.isneginf(params.visible_bias), -np.inf, base)
    start = with_finite_biases(params.replace(visible_bias=base))
    fixed, base, betas = xp.stop_gradient((with_finite_biases(params), start.visible_bias, betas))

    v = fixed.layer.draw(random.fold(seeds, 0), xp.broadcast_to(base, (len(seeds), len(base))))
    zeros = xp.zeros_like(v[:, 0])
    step = Partial(_step, seeds, fixed, base, betas)
    on_host = suits_host(3 * num_chains * terms_per_row(params), len(betas))
    with Progress("Annealing", len(betas) - 1, progress) as bar:
        v, gains, _ = run_loop(step, (v, zeros, zeros), len(betas) - 1, bar, on_host)
    hidden = fixed.hidden_layer.normaliser(xp.zeros_like(fixed.hidden_bias))
    base_log_z = fixed.layer.normaliser(base).sum() + hidden.sum()
    return AISResult(with_gradient(base_log_z + gains, params, v), to_states(fixed.layer, v))
