"""The kernel for binary units on a GPU or a TPU: each sum over a tile is one short reduction.

A visible unit's input is `a + l`, where `l ≥ 0` comes from the low bits of the hidden state and `a`
from the rest. As on a CPU, the *factored* form takes no exponential for each state:

    softplus(a + l) = softplus(a) + log(1 + sigmoid(a) · expm1(l))
    sigmoid(a + l)  = exp(l) / (exp(l) + exp(-a))

If the weights are too large for those tables, all units take the form for any scale, which has one
exponential for each state and unit:

    softplus(x) = max(x, 0) + log(1 + exp(-|x|))

In either form a *run* of eight units shares one log.

A GPU's compiler would cut the long loops of `binary_loops.py` into pieces, and store each. These
sums are laid out as `fusing.py` describes, so it stores nothing for each state and unit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

from jrbm.exact.enumeration.kernels import binary, binary_loops, fusing
from jrbm.exact.enumeration.kernels.binary_loops import RUN_LENGTH
from jrbm.exact.enumeration.kernels.columns import ColumnGroup, Halves
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import sigmoid, softplus
from jrbm.runtime.reductions import add_softplus, multiply_excesses, tree_reduce
from jrbm.runtime.trees import StaticInt, static_if_known
from jrbm.runtime.vmap_rules import for_every_model

Result = TypeVar("Result")


class FusedKernel(NamedTuple):
    """A `GroupKernel` for binary units with any weights.

    Attributes:
        columns: All the units of the group.
        is_factored: Whether the weights allow the factored form.
    """

    columns: ColumnGroup
    is_factored: jax.Array | StaticInt

    @property
    def places(self) -> Array:
        return self.columns.all_places

    def add_normalisers(self, high: Array, total: Array) -> Array:
        return total + self._in_its_form(_sum_softplus, self.columns.inputs(high))

    def sums(self, high: Array, weights: Array) -> Array:
        weighted_means = self._in_its_form(_weighted_means, self.columns.inputs(high), weights)
        return self.columns.gradient(high, weighted_means)

    def _in_its_form(self, function: Callable[..., Result], *args: Array | Halves) -> Result:
        """Returns `function(is_factored, *args)`, which sees `is_factored` as a Python bool."""
        forms = [partial(function, False, *args), partial(function, True, *args)]
        return xp.switch(self.is_factored, forms)


def make_kernel(columns: ColumnGroup) -> FusedKernel:
    """Returns the kernel, in the factored form if no factor and no run can leave the range."""
    dtype = columns.bias.dtype
    # These are shaped (units in a run, runs, low bits).
    weights = _in_runs(xp.stop_gradient(columns.low_weights).T, fill=0)
    gains_if_on = xp.maximum(weights, 0)
    gains_if_off = xp.maximum(-weights, 0)
    # The largest sum of `l` over a run has each bit on or off, whichever adds more.
    largest_of_runs = xp.maximum(gains_if_on.sum(0), gains_if_off.sum(0)).sum(1).max()
    largest_of_units = xp.abs(weights).sum(2).max()
    runs_fit = largest_of_runs < binary.largest_log_product(dtype)
    units_fit = largest_of_units < binary.largest_span(dtype)
    return FusedKernel(columns, static_if_known(for_every_model(runs_fit & units_fit)))


def _in_runs(table: Array, fill: float) -> Array:
    """Turns a table shaped `(rows, units)` into one shaped `(units in a run, runs, rows)`.

    Neighbouring units, which tend to have like weights, go to different runs.
    """
    num_rows, num_units = table.shape
    padded = xp.pad(table.T, ((0, -num_units % RUN_LENGTH), (0, 0)), constant_values=fill)
    return padded.reshape(RUN_LENGTH, -1, num_rows)


def _with_positive_low(inputs: Halves) -> Halves:
    """Returns `l` and `a`, by moving the least of each unit's low inputs to its high ones."""
    least = inputs.low.min(0, keepdims=True)
    return Halves(low=inputs.low - least, high=inputs.high + least)


# Log weights.


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_softplus(is_factored: bool, inputs: Halves) -> Array:
    """Returns `Σ softplus` of the inputs over the units, shaped `(high states, low states)`."""
    if is_factored:
        return _sum_softplus_factored(_with_positive_low(inputs))
    return _sum_softplus_at_any_scale(inputs)


def _sum_softplus_factored(inputs: Halves) -> Array:
    table = _in_runs(xp.expm1(inputs.low), fill=0)
    sigmoids = _in_runs(sigmoid(inputs.high), fill=0)
    # Factors are held less 1, so that those of many nearly silent units are not rounded away.
    excesses = [lax.mul(low, high) for low, high in fusing.unroll(table, sigmoids)]
    log_runs = xp.log1p(tree_reduce(multiply_excesses, excesses))
    return softplus(inputs.high).sum(1, keepdims=True) + log_runs.sum(0)


def _sum_softplus_at_any_scale(inputs: Halves) -> Array:
    halves = fusing.unroll(_in_runs(inputs.low, fill=0), _in_runs(inputs.high, fill=-np.inf))
    return add_softplus([lax.add(low, high) for low, high in halves]).sum(0)


# Derivatives. Their terms are shaped (high states, low states, units).


def _tables_for_means(is_factored: bool, inputs: Halves) -> Halves:
    """Returns what `_on_and_off` takes: `exp(l)` and `exp(-a)`, or else the inputs themselves."""
    if not is_factored:
        return inputs
    inputs = _with_positive_low(inputs)
    return binary_loops.odds(xp.exp(inputs.low), inputs.high)


def _on_and_off(is_factored: bool, tables: Halves) -> tuple[Array, Array]:
    """Returns the probability that each unit is on, and that it is off, in each state."""
    if not is_factored:
        inputs = tables.added()
        return sigmoid(inputs), sigmoid(-inputs)
    inverse = 1 / tables.added()
    return tables.low[None] * inverse, tables.high[:, None] * inverse


@_sum_softplus.defjvp
def _sum_softplus_jvp(
    is_factored: bool, primals: tuple[Halves], tangents: tuple[Halves]
) -> tuple[Array, Array]:
    (inputs,) = primals
    (input_changes,) = tangents
    tables = _tables_for_means(is_factored, inputs)
    tables, input_changes = lax.optimization_barrier((tables, input_changes))
    on, _ = _on_and_off(is_factored, tables)
    return _sum_softplus(is_factored, inputs), (on * input_changes.added()).sum(2)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weighted_means(is_factored: bool, inputs: Halves, weights: Array) -> Halves:
    """Returns `Σ weight · sigmoid` of the inputs, for each low state and for each high one."""

    def make_terms(tables: Halves, weights: Array) -> Array:
        on, _ = _on_and_off(is_factored, tables)
        return weights[:, :, None] * on

    return fusing.sum_both_ways(make_terms, _tables_for_means(is_factored, inputs), weights)


@_weighted_means.defjvp
def _weighted_means_jvp(
    is_factored: bool, primals: tuple[Halves, Array], tangents: tuple[Halves, Array]
) -> tuple[Halves, Halves]:
    def make_terms(
        tables: Halves, weights: Array, input_changes: Halves, weight_changes: Array
    ) -> Array:
        on, off = _on_and_off(is_factored, tables)
        return on * (weight_changes[:, :, None] + weights[:, :, None] * off * input_changes.added())

    inputs, weights = primals
    input_changes, weight_changes = tangents
    tables = _tables_for_means(is_factored, inputs)
    change = fusing.sum_both_ways(make_terms, tables, weights, input_changes, weight_changes)
    return _weighted_means(is_factored, inputs, weights), change
