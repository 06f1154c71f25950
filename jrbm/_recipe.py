"""The settings of a training run, and the defaults that `benchmarks/training.py` measures."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jrbm._checks import check_choice, check_count
from jrbm._history import HISTORY_TYPES

_NUM_CHAINS = 100


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Recipe:
    method: str
    optimizer: Any
    has_default_optimizer: bool
    batch_size: int | None
    num_chains: int
    gibbs_steps: int
    num_flips: int
    num_temperatures: int
    center: bool
    most_holes: int | None

    @property
    def is_deterministic(self) -> bool:
        return self.method == "exact" and self.batch_size is None


@functools.lru_cache(maxsize=8)
def _with_extra_args(optimizer: Any) -> Any:
    """Cached, because a new wrapper for the same optimizer would compile the loop again."""
    # Imported late: optax takes longer to load than the rest of the library.
    import optax

    if optimizer is None:
        optimizer = optax.scale_by_adam(b1=KNOBS["b1"], b2=KNOBS["b2"], eps=KNOBS["eps"])
    return optax.with_extra_args_support(optimizer)


KNOBS = dict(b1=0.9, b2=0.999, eps=1e-8, lr=0.01, flips=0, power=0.0)


def default_rate(
    recipe: Recipe, shape: tuple[int, ...], step: jax.Array, last_step: jax.Array
) -> jax.Array:
    """Adam's learning rate: a cosine from its peak at step 0 to nothing at `last_step`."""
    return KNOBS["lr"] * ((1 + jnp.cos(jnp.pi * step / last_step)) / 2) ** (1 + KNOBS["power"])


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
        gibbs_steps = 1
    return Recipe(
        method=method,
        optimizer=_with_extra_args(optimizer),
        has_default_optimizer=optimizer is None,
        batch_size=batch_size,
        num_chains=check_count(num_chains, "num_chains"),
        gibbs_steps=check_count(gibbs_steps, "gibbs_steps"),
        num_flips=KNOBS["flips"],
        num_temperatures=min(24, max(6, round(math.sqrt(sum(shape))))),
        center=bool(center),
        most_holes=most_holes,
    )
