"""Annealed importance sampling, as in Salakhutdinov and Murray (2008).

Chains are drawn from a base of independent units, and pass through the tempered models `p_β` as β
rises from 0 to 1. With `p*` for an unnormalised probability, a chain's log weight is

    log Z_base + Σ_t log p*_β(t+1)(v_t) - log p*_β(t)(v_t)

where `v_(t+1)` is one Gibbs sweep from `v_t` at `β(t+1)`. The weight's expectation is Z.
"""

import dataclasses

import jax
import numpy as np

from jrbm.layers.standardisation import to_states
from jrbm.mcmc import tempered
from jrbm.mcmc.annealing.annealer import Annealer, both_ways
from jrbm.mcmc.gradients import with_gradient
from jrbm.mcmc.textbook import TextbookPath
from jrbm.model.checks import check_params, check_room
from jrbm.model.rbm import RBM
from jrbm.runtime import meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete, to_host
from jrbm.runtime.checks import check_count, nan_unless
from jrbm.runtime.compiling import to_device
from jrbm.runtime.loops import Progress
from jrbm.runtime.maths import ROUNDING
from jrbm.runtime.public import public_function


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
    base_model = tempered.as_constant(params.replace(visible_bias=base_logits))
    path = TextbookPath(tempered.as_constant(params), base_model.visible_bias)
    schedule = xp.stop_gradient(betas)
    no_reverse_states = np.zeros((0, len(base_logits)), base_logits.dtype)
    num_steps = len(betas) - 1
    with Progress("Annealing", num_chains * num_steps, progress) as bar:
        annealer = Annealer(seed, bar)
        particles = annealer.start(path, schedule, both_ways(no_reverse_states, num_chains))
        particles = annealer.run(path, schedule, particles, num_steps)

    v = path.states(particles.state)
    return AISResult(
        log_weights=with_gradient(particles.log_weights + path.base_log_z(), params, v),
        visible=to_device(to_states(path.params.layer, v)),
    )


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
