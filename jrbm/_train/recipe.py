"""The settings of a training run, and the defaults that `benchmarks/training.py` measures."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrbm._base import checks, concrete
from jrbm._exact import Graph
from jrbm._model import RBM, Data, check_room
from jrbm._train.history import History
from jrbm._train.optimizers import Optimizer, check_optimizer

_NUM_CHAINS = 100
# Smaller models have cheaper sweeps, and get more of them, within these bounds.
_TERMS_PER_STEP, _LEAST_SWEEPS, _MOST_SWEEPS = 90_000, 2, 30
# Without it, weights grow until the chains freeze, and a longer run ends worse.
_WEIGHT_DECAY = 1e-4
# Little momentum keeps the model from running ahead of its chains. An epsilon as large as a
# batch's noise keeps the weights of rare units from wandering.
_NOISY_ADAM, _QUIET_ADAM = {"b1": 0.5, "eps": 0.01}, {"eps": 1e-6}
# For 20 hidden units and 10,000 steps. Larger models and longer runs need smaller steps.
_PEAK_RATE = 0.06


class Method(NamedTuple):
    """One way to get the model's side of the gradient."""

    # (recipe, seed, params, data, means) -> the fields of a first `FitState` that are its own
    init: Callable[..., dict[str, Any]]
    # (recipe, seed, params, data, state, batch) -> a `Slope`, and the new state
    step: Callable[..., Any]
    history: type[History]
    is_exact: bool = False
    has_chains: bool = True
    has_chain_per_row: bool = False
    sweep_cost: int = 1  # what a sweep of its chains costs, in sweeps of plain ones


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Recipe:
    method: Method
    optimizer: Optimizer
    has_default_optimizer: bool
    batch_size: int | None
    num_chains: int
    gibbs_steps: int
    center: bool
    most_holes: int | None
    graph: Graph | None

    @property
    def is_deterministic(self) -> bool:
        return self.method.is_exact and self.batch_size is None


def _decay(gradient: RBM, params: RBM) -> RBM:
    pull = _WEIGHT_DECAY * (jnp.sign(params.weights) + params.weights)
    return gradient.replace(weights=gradient.weights + pull)


def _default_optimizer(noisy: bool, has_chains: bool) -> Optimizer:
    # Imported late: optax takes longer to load than the rest of the library.
    import optax

    adam = optax.scale_by_adam(**_NOISY_ADAM if noisy else _QUIET_ADAM)
    chained = optax.chain(optax.stateless(_decay), adam) if has_chains else adam
    return Optimizer(chained, (noisy, has_chains))


def default_rate(num_hidden: int, step: jax.Array, last_step: jax.Array) -> jax.Array:
    """Adam's learning rate, which falls from its peak at step 0 to nothing at `last_step`.

    The square gives a long tail of small steps, in which chains can catch up with the model.
    """
    length = jnp.maximum(last_step, 1000) / 10_000
    peak = _PEAK_RATE / math.sqrt(max(num_hidden, 10) / 20) * length**-0.25
    return peak * jnp.square((1 + jnp.cos(jnp.pi * (step / last_step))) / 2)


def make_recipe(
    params: RBM,
    data: Data,
    method: Method,
    optimizer: Any,
    batch_size: int | None,
    num_chains: int | None,
    gibbs_steps: int | None,
    center: bool,
    graph: Graph | None,
) -> Recipe:
    if batch_size is not None:
        batch_size = checks.check_count(batch_size, "batch_size")
        check_room(params, batch_size, "batch_size")
    if num_chains is None:
        num_chains = batch_size if method.has_chain_per_row and batch_size else _NUM_CHAINS
    if gibbs_steps is None:
        sweeps = min(_MOST_SWEEPS, max(_LEAST_SWEEPS, round(_TERMS_PER_STEP / params.weights.size)))
        gibbs_steps = max(1, sweeps // method.sweep_cost)
    has_chains, is_noisy = method.has_chains, not method.is_exact or batch_size is not None
    mask = None if data.observed is None or has_chains else concrete(data.observed)
    check_room(params, num_chains := checks.check_count(num_chains, "num_chains"), "num_chains")
    if optimizer is None:
        chosen = _default_optimizer(is_noisy, has_chains)
    else:
        chosen = check_optimizer(optimizer, params)
    return Recipe(
        method=method,
        optimizer=chosen,
        has_default_optimizer=optimizer is None,
        batch_size=batch_size,
        num_chains=num_chains,
        gibbs_steps=checks.check_count(gibbs_steps, "gibbs_steps"),
        center=bool(center) and not chosen.holds_model,
        most_holes=None if mask is None else int((~mask).sum(1).max()),
        graph=graph,
    )
