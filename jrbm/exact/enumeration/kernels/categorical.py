"""The kernel for categorical columns: a matrix product in place of each logsumexp.

A column has an input `a + l` for each category, where `l` comes from the low bits of the hidden
state and `a` from the rest. Then

    logsumexp(a + l) = logsumexp(a) + max(l) + log( softmax(a) · exp(l - max(l)) )

The argument of the log is the column's *factor*. For a whole tile, the factors are one matrix
product, as deep as there are categories. Columns are taken in blocks, and on a CPU the factors of a
block share one log. An accelerator would store the product, so there a shallow one is written out.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.exact.enumeration.kernels import floats, fusing, plain
from jrbm.exact.enumeration.kernels.columns import PADDING, ColumnGroup, GroupKernel, Halves
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, largest_log
from jrbm.runtime.reductions import tree_reduce

# With fewer, the logs take a noticeable share of the time. With more, the factors leave the cache.
_MOST_COLUMNS_PER_BLOCK = 8
# A deeper product does enough arithmetic for each factor to repay storing it.
_MOST_CATEGORIES_UNROLLED = 32


class CategoricalKernel(NamedTuple):
    """A `GroupKernel` for the columns whose factors cannot underflow.

    Attributes:
        columns: The group, with padding in place of the other columns, and to fill the last block.
        places: Which of the group's features each of its own is.
        table: `exp(l - max(l))`, shaped `(blocks, columns per block, categories, low states)`.
        low_terms: `Σ max(l)` over the columns, for each low state.
    """

    columns: ColumnGroup
    places: Array
    table: Array
    low_terms: Array

    def add_normalisers(self, high: Array, total: Array) -> Array:
        high_inputs = self.columns.high_inputs(high)
        probabilities = self._softmax_in_blocks(high_inputs)
        high_terms = self.columns.layer.normaliser(high_inputs).sum(1, keepdims=True)
        separate_terms = high_terms + self.low_terms[None]
        return total + separate_terms + self._sum_log_factors(probabilities)

    def _sum_log_factors(self, probabilities: Array) -> Array:
        """Returns `Σ log(factor)` over the columns, shaped `(high states, low states)`."""
        _, _, num_high, num_categories = probabilities.shape
        num_low = len(self.low_terms)
        is_fused = self.columns.tiling.limits.fused
        if is_fused and num_categories <= _MOST_CATEGORIES_UNROLLED:
            pairs = fusing.unroll(
                low=self.table.reshape(-1, num_categories, num_low).transpose(1, 0, 2),
                high=probabilities.reshape(-1, num_high, num_categories).transpose(2, 0, 1),
            )
            factors = tree_reduce(lax.add, [lax.mul(low, high) for low, high in pairs])
            return xp.log(factors).sum(0)

        def add_block(logs: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            factors = dot(*block)
            block_logs = xp.log(factors).sum(0) if is_fused else _sum_with_one_log(factors)
            return logs + block_logs, None

        zeros: Array = jnp.zeros_like(probabilities, shape=(num_high, num_low))
        logs, _ = lax.scan(add_block, zeros, (probabilities, self.table))
        return logs

    def sums(self, high: Array, weights: Array) -> Array:
        def sum_block(block: tuple[Array, Array]) -> tuple[Array, Array]:
            # A category's mean is its own term of the factor, over the whole factor.
            probabilities, table = block
            ratios = floats.quotient(weights[None], dot(probabilities, table))
            return table * dot(probabilities.mT, ratios), probabilities * dot(ratios, table.mT)

        blocks = (self._softmax_in_blocks(self.columns.high_inputs(high)), self.table)
        by_low, by_high = lax.map(sum_block, blocks)
        num_high, num_low = weights.shape
        weighted_means = Halves(
            low=by_low.reshape(-1, num_low).T,
            high=by_high.transpose(2, 0, 1, 3).reshape(num_high, -1),
        )
        return self.columns.gradient(high, weighted_means)

    def _softmax_in_blocks(self, high_inputs: Array) -> Array:
        """Returns `softmax(a)`, shaped `(blocks, columns per block, high states, categories)`."""
        num_blocks, block_size, num_categories, _ = self.table.shape
        probabilities = self.columns.layer.mean(high_inputs)
        probabilities = probabilities.reshape(-1, num_blocks, block_size, num_categories)
        return probabilities.transpose(1, 2, 0, 3)


@jax.custom_jvp
def _sum_with_one_log(factors: Array) -> Array:
    """Returns `log(factors).sum(0)`."""
    return floats.log_of_product(list(factors))


_sum_with_one_log.defjvps(lambda changes, _, factors: (changes / factors).sum(0))


class _FusedAnyScaleKernel(plain.PlainKernel):
    """The kernel for a block of columns that are out of range, on an accelerator.

    It stores only the two sums of each softmax, and computes the means again for either half.
    """

    def sums(self, high: Array, weights: Array) -> Array:
        shape = (*weights.shape, self.columns.layer.num_columns, -1)

        def make_terms(inputs: Halves, tops: Array, scaled_weights: Array) -> Array:
            terms = scaled_weights * xp.exp(inputs.added().reshape(shape) - tops)
            return terms.reshape(*weights.shape, -1)

        inputs = self.columns.inputs(high)
        logits = inputs.added().reshape(shape)
        tops = largest_log(logits, 3)
        scaled_weights = weights[:, :, None, None] / xp.exp(logits - tops).sum(3, keepdims=True)
        weighted_means = fusing.sum_both_ways(make_terms, inputs, tops, scaled_weights)
        return self.columns.gradient(high, weighted_means)


def make_kernels(columns: ColumnGroup) -> list[GroupKernel]:
    """Returns this kernel, and a plain one for any columns whose weights are out of its range."""
    num_columns = columns.layer.num_columns
    num_categories = len(columns.bias) // num_columns
    inputs = columns.low_inputs().T.reshape(num_columns, num_categories, -1)
    tops = largest_log(inputs, 1)[:, 0]

    # A factor is at least the least entry of its table. The entries of softmax(a) that underflow
    # must be lost in the rounding of that.
    info = np.finfo(inputs.dtype)
    most_spread = -math.log(num_categories * float(info.tiny) / float(info.eps))
    is_out_of_range = (tops - inputs.min(1)).max(1) > most_spread

    num_blocks = math.ceil(num_columns / _MOST_COLUMNS_PER_BLOCK)
    block_size = math.ceil(num_columns / num_blocks)
    numbers = np.arange(num_blocks * block_size, dtype=np.int32)
    chosen = xp.where(xp.rows_at(is_out_of_range, numbers, fill=True), PADDING, numbers)
    in_range, places = columns.select(chosen)
    table = xp.exp(xp.rows_at(inputs - tops[:, None], chosen, fill=0))
    kernel = CategoricalKernel(
        columns=in_range,
        places=places,
        table=table.reshape(num_blocks, block_size, num_categories, -1),
        low_terms=xp.where(is_out_of_range[:, None], 0, tops).sum(0),
    )
    ranked = xp.argsort(~is_out_of_range, stable=True).astype(np.int32)
    block_kernel = _FusedAnyScaleKernel if columns.tiling.limits.fused else plain.PlainKernel
    count = is_out_of_range.sum()
    return [kernel, *plain.kernels_for_out_of_range(columns, ranked, count, block_kernel)]
