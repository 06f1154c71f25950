"""The categorical kernel: a matrix product in place of each logsumexp.

A column's inputs are `a + l`, where `l` comes from the low bits of the hidden state and `a` from
the rest. Then

    Σ_k exp(a_k + l_k) = exp(logsumexp(a) + max(l)) · (softmax(a) @ exp(l - max(l)))

The last factor is a product as deep as there are categories, over the whole tile. The factors of
several columns share one log.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jrbm.exact.enumeration.kernels.columns import (
    NOWHERE,
    Columns,
    make_leftovers,
    plain_normalisers,
)
from jrbm.exact.enumeration.kernels.floats import log_of_product, quotient
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot

# With fewer the logs tell, and with more the factors fall out of the cache.
_MOST_COLUMNS_PER_LOG = 8


@jax.custom_jvp
def _sum_of_logs(factors: Array) -> Array:
    return log_of_product(list(factors))


_sum_of_logs.defjvps(lambda changes, _, factors: (changes / factors).sum(0))


class Products(NamedTuple):
    columns: Columns
    places: Array
    table: Array  # exp(l - max(l)), as (groups, columns per log, categories, low)
    from_low: Array  # Σ max(l)

    def _high(self, high: Array) -> tuple[Array, Array]:
        """softmax(a) as `(groups, columns per log, high, categories)`, and Σ logsumexp(a)."""
        inputs, layer = self.columns.from_high(high), self.columns.layer
        shares = layer.mean(inputs).reshape(len(high), *self.table.shape[:3])
        return shares.transpose(1, 2, 0, 3), layer.normaliser(inputs).sum(1, keepdims=True)

    def log_normalisers(self, high: Array, total: Array) -> Array:
        def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
            return total + _sum_of_logs(dot(*group)), None

        shares, from_high = self._high(high)
        outer = from_high + self.from_low[None]
        return total + outer + lax.scan(add, xp.zeros_like(outer), (shares, self.table))[0]

    def sums(self, high: Array, weights: Array) -> Array:
        def sums(group: tuple[Array, Array]) -> tuple[Array, Array]:
            shares, table = group
            ratios = quotient(weights[None], dot(shares, table))
            return table * dot(shares.mT, ratios), shares * dot(ratios, table.mT)

        by_low, by_high = lax.map(sums, (self._high(high)[0], self.table))
        by_high = by_high.transpose(2, 0, 1, 3).reshape(len(high), -1)
        return self.columns.sums(high, by_low.reshape(-1, weights.shape[1]).T, by_high)


def make_parts(columns: Columns, listed_bias: Array) -> list[Any]:
    count, size, info = columns.layer.num_columns, len(columns.bias), np.finfo(columns.bias.dtype)
    # A factor is at least its table's least entry. A share that underflows must not show in it.
    limit = -math.log(float(info.tiny) / float(info.eps) * size / count)
    inputs = columns.from_low().T.reshape(count, size // count, -1)
    tops = xp.stop_gradient(inputs).max(1, keepdims=True)
    left_out = (tops[:, 0] - inputs.min(1)).max(1) > limit

    groups = math.ceil(count / _MOST_COLUMNS_PER_LOG)
    ranks = np.arange(groups * math.ceil(count / groups), dtype=np.int32)
    chosen = xp.where(xp.rows_at(left_out, ranks, True), NOWHERE, ranks)
    table = xp.exp(xp.rows_at(inputs - tops, chosen, 0)).reshape(groups, -1, *inputs.shape[1:])
    kept = Products(
        *columns.taken(chosen), table, xp.where(left_out[:, None], 0, tops[:, 0]).sum(0)
    )
    ranked = xp.argsort(~left_out, stable=True).astype(np.int32)
    return [kept, *make_leftovers(columns, ranked, left_out.sum(), plain_normalisers)]
