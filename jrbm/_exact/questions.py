"""What may be asked of one row, given its known columns."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jrbm._base import bias_term, nan_unless, random
from jrbm._exact.door import Sum
from jrbm._model import RBM


class Row(NamedTuple):
    params: RBM
    known: jax.Array  # its features, with 0 at the holes
    observed: jax.Array
    seed: jax.Array | None
    rest: Sum  # the model of its holes, and of the hidden layer
    places: jax.Array  # where the features of `rest` belong
    offset: Any  # the log weight that `rest` leaves out

    def filled(self, features: jax.Array) -> jax.Array:
        whole = jnp.broadcast_to(self.known, (*features.shape[:-1], len(self.known)))
        return whole.at[..., self.places].set(features, mode="drop")

    def base(self, columns: jax.Array) -> jax.Array:
        return jnp.where(columns, self.params.layer.base(self.known), 0).sum()


class Question(Protocol):
    """A hashable function of a row, whose answer is one array."""

    def shape(self, params: RBM) -> tuple[int, ...]: ...

    def __call__(self, row: Row) -> Any: ...


@dataclasses.dataclass(frozen=True)
class LogWeight:
    """log Σ over the holes of exp(-F)."""

    def shape(self, params: RBM) -> tuple[int, ...]:
        return ()

    def __call__(self, row: Row) -> jax.Array:
        own = row.base(row.observed) + bias_term(row.known, row.params.visible_bias)
        return own + row.offset + row.rest.log_z()


@dataclasses.dataclass(frozen=True)
class Means:
    def shape(self, params: RBM) -> tuple[int, ...]:
        return params.visible_bias.shape

    def __call__(self, row: Row) -> jax.Array:
        log_z, means = row.rest.log_z_and_moments()
        return nan_unless(~jnp.isnan(log_z), row.filled(means.visible))


@dataclasses.dataclass(frozen=True)
class HiddenMeans:
    def shape(self, params: RBM) -> tuple[int, ...]:
        return params.hidden_bias.shape

    def __call__(self, row: Row) -> jax.Array:
        return row.rest.log_z_and_moments()[1].hidden


@dataclasses.dataclass(frozen=True)
class Draws:
    count: int

    def shape(self, params: RBM) -> tuple[int, ...]:
        return self.count, len(params.visible_bias)

    def __call__(self, row: Row) -> jax.Array:
        assert row.seed is not None
        drawn = row.rest.draw(random.spawn(row.seed, 2 * self.count).reshape(2, self.count, 2))
        return nan_unless(~jnp.isnan(drawn).any(), row.filled(drawn))


@dataclasses.dataclass(frozen=True)
class Likeliest:
    """For each of the likeliest joint states: its features, its hidden units and its log p."""

    count: int

    def shape(self, params: RBM) -> tuple[int, ...]:
        return self.count, sum(params.weights.shape) + 1

    def __call__(self, row: Row) -> jax.Array:
        log_p, v, h = row.rest.likeliest(self.count)
        return jnp.hstack([row.filled(v), h, (log_p + row.base(~row.observed))[:, None]])
