"""The settings of a training run, and the defaults that `benchmarks/training.py` measures."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jrbm._checks import check_choice, check_count
from jrbm._history import HISTORY_TYPES
from jrbm._negatives import NUM_SCOUTS
from jrbm._params import RBM

_NUM_CHAINS = 100
_TERMS_PER_STEP = 90_000
_WEIGHT_DECAY = 1e-4
# With fewer chains, a scout would outweigh them all by chance, and bias the gradient.
_LEAST_CHAINS_FOR_SCOUTS = 50


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Recipe:
    method: str
    optimizer: Any
    has_default_optimizer: bool
    batch_size: int | None
    num_chains: int
    gibbs_steps: int
    num_scouts: int
    num_temperatures: int
    center: bool
    most_holes: int | None

    @property
    def is_deterministic(self) -> bool:
        return self.method == "exact" and self.batch_size is None


def _decay(gradient: RBM, params: RBM) -> RBM:
    """Without this, weights grow until the chains freeze, and a longer run ends worse."""
    pull = _WEIGHT_DECAY * (jnp.sign(params.weights) + params.weights)
    return dataclasses.replace(gradient, weights=gradient.weights + pull)


@functools.lru_cache(maxsize=8)
def _with_extra_args(optimizer: Any, noisy: bool, has_chains: bool) -> Any:
    """Cached, because a new wrapper for the same optimizer would compile the loop again."""
    # Imported late: optax takes longer to load than the rest of the library.
    import optax

    if optimizer is None:
        # An epsilon as large as a batch's noise keeps the weights of rare units from wandering.
        # Little momentum keeps the model from running ahead of its chains.
        optimizer = optax.scale_by_adam(**{"b1": 0.5, "eps": 0.01} if noisy else {"eps": 1e-6})
        if has_chains:
            optimizer = optax.chain(optax.stateless(_decay), optimizer)
    return optax.with_extra_args_support(optimizer)


def default_rate(shape: tuple[int, ...], step: jax.Array, last_step: jax.Array) -> jax.Array:
    """Adam's learning rate, which falls from its peak at step 0 to nothing at `last_step`.

    The peak is lower for more hidden units and for longer runs. The square gives a long tail of
    small steps, in which chains can catch up with the model.
    """
    peak = (
        0.06 / math.sqrt(max(shape[1], 10) / 20) * (jnp.maximum(last_step, 1000) / 10_000) ** -0.25
    )
    return peak * jnp.square((1 + jnp.cos(jnp.pi * step / last_step)) / 2)


def _default_sweeps(shape: tuple[int, ...], method: str) -> int:
    """Smaller models have cheaper sweeps, and get more. Tempering has more chains to move."""
    sweeps = min(30, max(2, round(_TERMS_PER_STEP / math.prod(shape))))
    return max(1, sweeps // 8) if method == "tempered" else sweeps


def make_recipe(
    shape: tuple[int, ...],
    method: str,
    optimizer: Any,
    batch_size: int | None,
    num_chains: int | None,
    gibbs_steps: int | None,
    center: bool,
    most_holes: int | None,
) -> Recipe:
    check_choice(method, "method", tuple(HISTORY_TYPES))
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            f"optimizer is {optimizer!r}, but must come from optax, as optax.adam(0.01) does."
        )
    if batch_size is not None:
        batch_size = check_count(batch_size, "batch_size")
    if num_chains is None:
        num_chains = batch_size if method == "cd" and batch_size else _NUM_CHAINS
    if gibbs_steps is None:
        gibbs_steps = _default_sweeps(shape, method)
    num_chains = check_count(num_chains, "num_chains")
    scouting = method == "pcd" and num_chains >= _LEAST_CHAINS_FOR_SCOUTS
    has_chains = method != "exact"
    return Recipe(
        method=method,
        optimizer=_with_extra_args(optimizer, has_chains or batch_size is not None, has_chains),
        has_default_optimizer=optimizer is None,
        batch_size=batch_size,
        num_chains=num_chains,
        gibbs_steps=check_count(gibbs_steps, "gibbs_steps"),
        num_scouts=NUM_SCOUTS if scouting else 0,
        num_temperatures=min(24, max(6, round(math.sqrt(sum(shape))))),
        center=bool(center),
        most_holes=most_holes,
    )
