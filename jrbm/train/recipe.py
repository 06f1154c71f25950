"""The settings of a training run, and the defaults that `benchmarks/training.py` measures."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrbm.layers.holes import Holes
from jrbm.model.checks import check_room
from jrbm.model.data import Dataset
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, as_array, concrete
from jrbm.runtime.checks import nan_unless
from jrbm.train.optimizers import Optimizer, check_optimizer
from jrbm.train.results import History

_NUM_CHAINS = 100
# Smaller models have cheaper sweeps, and get more of them, within these bounds.
_TERMS_PER_STEP, _LEAST_SWEEPS, _MOST_SWEEPS = 90_000, 2, 30
# Without it, weights grow until the chains freeze, and a longer run ends worse.
_WEIGHT_DECAY = 1e-4
# Little momentum keeps the model from running ahead of its chains. An epsilon as large as a
# batch's noise keeps the weights of rare units from wandering.
_NOISY_ADAM, _QUIET_ADAM = {"b1": 0.5, "eps": 0.01}, {"eps": 1e-6}
# The gradient of a real unit shrinks with its weights, and a long memory would stall a weak one.
_QUIET_ADAM_FOR_REAL_UNITS = _QUIET_ADAM | {"b2": 0.9}
# For 20 hidden units and 10,000 steps. Larger models and longer runs need smaller steps.
_PEAK_RATE = 0.06


class Method(NamedTuple):
    """One way to get the model's side of the gradient."""

    # (recipe, seed, params, data, means) -> the fields of a first `FitState` that are its own
    init: Callable[..., dict[str, Any]]
    # (recipe, seed, params, data, state, batch) -> a `Gradient`, and the new state
    step: Callable[..., Any]
    history: type[History]
    is_exact: bool = False
    has_chains: bool = True
    has_chain_per_row: bool = False
    sweep_cost: int = 1  # what a sweep of its chains costs, in sweeps of plain ones


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FitConfig:
    method: Method
    optimizer: Optimizer
    batch_size: int | None
    num_chains: int
    gibbs_steps: int
    center: bool
    most_holes: int | None  # of a row: among its sheared columns, or with no chains among all

    @property
    def is_deterministic(self) -> bool:
        return self.method.is_exact and self.batch_size is None


def _decay(strength: Any, gradient: RBM, params: RBM) -> RBM:
    pull = strength * (jnp.sign(params.weights) + params.weights)
    return gradient.replace(weights=gradient.weights + pull)


def _default_optimizer(adam: dict[str, float], has_chains: bool, weight_decay: Any) -> Optimizer:
    # Imported late: optax takes longer to load than the rest of the library.
    import optax

    strength = _WEIGHT_DECAY * has_chains if weight_decay is None else _check_decay(weight_decay)
    steps = optax.scale_by_adam(**adam)
    if has_chains or weight_decay is not None:
        steps = optax.chain(optax.stateless(partial(_decay, strength)), steps)
    is_traced = xp.has_tracers(strength)
    identity = steps if is_traced else (*adam.items(), has_chains, weight_decay is None, strength)
    return Optimizer(steps, identity, has_tracers=is_traced, is_default=True)


def _check_decay(weight_decay: Any) -> Any:
    array = as_array(weight_decay, "weight_decay")
    if (known := concrete(array)) is None and not array.ndim:
        return nan_unless(array >= 0, array.astype("float32"))
    if array.ndim or not 0 <= known < math.inf:  # type: ignore[operator]
        raise ValueError(
            f"weight_decay is {weight_decay}, but must be one finite number, 0 or more."
        )
    return float(known)  # type: ignore[arg-type]


def default_rate(params: RBM, step: Array, last_step: Array) -> Array:
    """Adam's learning rate, which falls from its peak at step 0 to nothing at `last_step`.

    The square gives a long tail of small steps, in which chains can catch up with the model.
    """
    length = jnp.maximum(last_step, 1000) / 10_000
    peak = _PEAK_RATE / math.sqrt(max(len(params.hidden_bias), 10) / 20) * length**-0.25
    return peak * jnp.square((1 + jnp.cos(jnp.pi * (step / last_step))) / 2)


def make_recipe(
    params: RBM,
    data: Dataset,
    method: Method,
    *,
    optimizer: Any,
    weight_decay: Any,
    batch_size: int | None,
    num_chains: int | None,
    gibbs_steps: int | None,
    center: bool,
) -> FitConfig:
    if batch_size is not None:
        batch_size = checks.check_count(batch_size, "batch_size")
        check_room(params, batch_size, "batch_size")
    if num_chains is None:
        num_chains = batch_size if method.has_chain_per_row and batch_size else _NUM_CHAINS
    if gibbs_steps is None:
        sweeps = min(_MOST_SWEEPS, max(_LEAST_SWEEPS, round(_TERMS_PER_STEP / params.weights.size)))
        gibbs_steps = max(1, sweeps // method.sweep_cost)
    has_chains, is_noisy = method.has_chains, not method.is_exact or batch_size is not None
    most_holes = None
    if data.observed is not None and has_chains:
        most_holes = Holes.most_in(params.layer, data.observed)
    elif data.observed is not None and (mask := concrete(data.observed)) is not None:
        most_holes = int((~mask).sum(1).max())
    check_room(params, num_chains := checks.check_count(num_chains, "num_chains"), "num_chains")
    if optimizer is None:
        is_discrete = params.hidden_layer.layout.is_discrete
        quiet = _QUIET_ADAM if is_discrete else _QUIET_ADAM_FOR_REAL_UNITS
        chosen = _default_optimizer(_NOISY_ADAM if is_noisy else quiet, has_chains, weight_decay)
    elif weight_decay is not None:
        raise ValueError(
            "weight_decay is the default optimizer's, but optimizer= replaces that. Leave one out, "
            "or use the optimizer's own decay, as in optax.adamw."
        )
    else:
        chosen = check_optimizer(optimizer, params)
    return FitConfig(
        method=method,
        optimizer=chosen,
        batch_size=batch_size,
        num_chains=num_chains,
        gibbs_steps=checks.check_count(gibbs_steps, "gibbs_steps"),
        center=bool(center),
        most_holes=most_holes,
    )
