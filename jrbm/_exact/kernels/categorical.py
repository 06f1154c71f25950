"""The categorical kernel: a matrix product in place of each logsumexp.

A column's inputs are `a + l`, where `l` comes from the low bits of the hidden state and `a` from
the rest. Then

    Σ_k exp(a_k + l_k) = exp(logsumexp(a) + max(l)) · (softmax(a) @ exp(l - max(l)))

The last factor is a product as deep as there are categories, over the whole tile. The factors of
several columns share one log.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import dot
from jrbm._exact.kernels.columns import Columns
from jrbm._exact.kernels.floats import log_of_product, quotient
from jrbm._exact.kernels.leftovers import plain_normalisers

# With fewer the logs tell, and with more the factors fall out of the cache.
_MOST_COLUMNS_PER_LOG = 8


@jax.custom_jvp
def _sum_of_logs(factors: jax.Array) -> jax.Array:
    return log_of_product(list(factors))


_sum_of_logs.defjvps(lambda changes, _, factors: (changes / factors).sum(0))


class Products(NamedTuple):
    columns: Columns
    places: jax.Array
    left_out: jax.Array
    table: jax.Array  # exp(l - max(l)), as (groups, columns per log, categories, low)
    from_low: jax.Array  # Σ max(l)

    def _high(self, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        """softmax(a) as `(groups, columns per log, high, categories)`, and Σ logsumexp(a)."""
        inputs, layer = self.columns.from_high(high), self.columns.layer
        shares = layer.mean(inputs).reshape(len(high), *self.table.shape[:3])
        return shares.transpose(1, 2, 0, 3), layer.normaliser(inputs).sum(1, keepdims=True)

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        def add(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + _sum_of_logs(dot(*group)), None

        shares, from_high = self._high(high)
        outer = from_high + self.from_low[None]
        return outer + lax.scan(add, jnp.zeros_like(outer), (shares, self.table))[0]

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        def sums(group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            shares, table = group
            ratios = quotient(weights[None], dot(shares, table))
            return table * dot(shares.mT, ratios), shares * dot(ratios, table.mT)

        by_low, by_high = lax.map(sums, (self._high(high)[0], self.table))
        by_high = by_high.transpose(2, 0, 1, 3).reshape(len(high), -1)
        return by_low.reshape(-1, weights.shape[1]).T, by_high

    @staticmethod
    def at_any_scale(columns: Columns, high: jax.Array) -> jax.Array:
        return plain_normalisers(columns, high)


def make_part(columns: Columns, listed_bias: jax.Array) -> Products:
    count, size, info = columns.layer.num_columns, len(columns.bias), jnp.finfo(columns.bias.dtype)
    # A factor is at least its table's least entry. A share that underflows must not show in it.
    limit = -math.log(float(info.tiny) / float(info.eps) * size / count)
    inputs = columns.from_low().T.reshape(count, size // count, -1)
    left_out = (inputs.max(1) - inputs.min(1)).max(1) > limit

    groups = math.ceil(count / _MOST_COLUMNS_PER_LOG)
    columns = columns.blanked(left_out).padded(groups * math.ceil(count / groups))
    inputs = columns.from_low().T.reshape(groups, -1, *inputs.shape[1:])
    peaks = lax.stop_gradient(inputs).max(2, keepdims=True)
    return Products(
        columns, jnp.arange(size), left_out, jnp.exp(inputs - peaks), peaks.sum((0, 1, 2))
    )
