"""The plan for listed binary units, which splits each input of the other layer in two.

    log weight(h) = c·h + Σ over columns of normaliser(a + l)

`l` is the part of `b + W·h` that comes from the low bits of `h`, and `a` is the rest. In a tile,
`l` depends only on the column of the table and `a` only on the row, so each is computed once for
many states. The summed-out columns are grouped by kind, and each kind has a kernel that joins the
halves in less time than its normaliser would take.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jrbm.exact.enumeration.kernels import binary, binary_fused, categorical, gaussian, plain
from jrbm.exact.enumeration.kernels.columns import ColumnGroup, GroupKernel
from jrbm.exact.enumeration.tiles import Limits, Tiling, columns_per_tile
from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit, suits_host
from jrbm.runtime.maths import dot

_KINDS_WITH_A_KERNEL = (Binary, Categorical, Gaussian)
# In a smaller tile, the tables cost more than they save.
_LEAST_TILE_BITS = 9
# Squared weights are counted in steps of 1/256. Smaller ones have no bearing on a kernel's range.
_STEPS_PER_SQUARED_WEIGHT = 2**8


class SplitSums(NamedTuple):
    """A gradient, in the form in which the kernels give it.

    Attributes:
        of_kernels: What each kernel's `sums` returns.
        of_hidden_bias: The gradient in `c`, in the plan's order of units.
    """

    of_kernels: list[Array]
    of_hidden_bias: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitPlan:
    """A `Plan` that adds up the normalisers of several kernels. It reorders the listed units.

    Attributes:
        tiling: How the states are cut into tiles.
        kernels: Between them, they take each summed-out column once.
        feature_places: For the features of all the kernels in turn, which of the model's each is.
            Padding has the place just past the last.
        hidden_bias: `c`, in the plan's order of units.
        unit_places: Where each of the model's hidden units stands in that order.
        layer: The layer that is summed out.
        is_plain: Whether the kernels are the plain formula, which NumPy can run.
    """

    tiling: Tiling
    kernels: list[GroupKernel]
    feature_places: Array
    hidden_bias: Array
    unit_places: Array
    layer: Layer
    is_plain: bool = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.hidden_bias.dtype

    @property
    def is_heavy(self) -> bool:
        return not self.is_plain and not self.layer.layout.is_binary

    def suits_host(self, extra_terms: float = 0) -> bool:
        terms = self.tiling.states_per_tile * self.layer.num_features
        return self.is_plain and suits_host(terms + extra_terms, self.tiling.num_tiles)

    def log_z(self, tile: Array) -> Array:
        log_weights = self.log_weights(tile)
        top = log_weights.max()
        return top + xp.log(xp.exp(log_weights - top).sum(1).sum())

    def log_weights(self, tile: Array) -> Array:
        low = self.tiling.low_states(self.dtype)
        high = self.tiling.high_states(tile, self.dtype)
        total = xp.zeros_like(high, shape=(len(high), len(low)))
        for kernel in self.kernels:
            total = kernel.add_normalisers(high, total)
        # c·h comes last, so that under `vmap` models that differ only in c share all the rest.
        high_terms = dot(high, self.hidden_bias[self.tiling.low :])
        low_terms = dot(low, self.hidden_bias[: self.tiling.low])
        return total + (high_terms[:, None] + low_terms[None])

    def sums(self, tile: Array, weights: Array) -> SplitSums:
        low = self.tiling.low_states(self.dtype)
        high = self.tiling.high_states(tile, self.dtype)
        of_hidden_bias = xp.concatenate([dot(weights.sum(0), low), dot(weights.sum(1), high)])
        return SplitSums([kernel.sums(high, weights) for kernel in self.kernels], of_hidden_bias)

    def zero_sums(self) -> SplitSums:
        num_units = len(self.hidden_bias)
        shapes = [(num_units + 1, len(kernel.places)) for kernel in self.kernels]
        of_kernels: list[Array] = [np.zeros(shape, self.dtype) for shape in shapes]
        return SplitSums(of_kernels, np.zeros(num_units, self.dtype))

    def gradient(self, sums: SplitSums) -> list[Array]:
        rows = xp.hstack(sums.of_kernels).T
        # All padding goes to a spare row, which is then cut off.
        table = xp.zeros_like(rows, shape=(self.layer.num_features + 1, rows.shape[1]))
        table = xp.put(table, self.feature_places, rows)[:-1]
        of_weights = table[:, self.unit_places]
        of_visible_bias = table[:, -1]
        return [of_weights, of_visible_bias, sums.of_hidden_bias[self.unit_places]]

    def states(self, tile: Array) -> tuple[Array, Array]:
        low, high = self.tiling.halves(tile, self.dtype)
        return xp.take(low, self.unit_places, 1), xp.take(high, self.unit_places, 1)

    def with_same_tiles(self, model: RBM) -> "SplitPlan":
        return _plan_in_order(model, self.tiling, xp.argsort(self.unit_places), self.is_plain)

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        return self.tiling.states_at(tiles, places, self.dtype)[:, self.unit_places]


def choose_tiling(model: RBM, limits: Limits, num_devices: int) -> Tiling | None:
    """Returns the tiles for this plan, or None if they are too small or a kind has no kernel."""
    if any(segment.kind not in _KINDS_WITH_A_KERNEL for segment in model.layer.segments):
        return None
    num_features, num_units = model.weights.shape
    sizes = (2,) * num_units
    most_bits = min(limits.state_bits, limits.term_bits - math.ceil(math.log2(num_features)))
    bits = columns_per_tile(sizes, most_bits, num_devices)
    if bits < _LEAST_TILE_BITS:
        return None
    # A little over half are low, since the work on low states is done once, and not in each tile.
    low = min(limits.low_bits, (bits + 3) // 2)
    return Tiling(sizes, low=low, high=bits - low, limits=limits)


def make_plan(model: RBM, tiling: Tiling, is_plain: bool) -> SplitPlan:
    """Returns the plan for a model. If `is_plain`, it has no fast kernel, and NumPy can run it."""
    # The weakest units become the low bits, which keeps the entries of the kernels' tables small.
    order = xp.argsort(_strengths(model.weights), stable=True)
    return _plan_in_order(model, tiling, order, is_plain)


def _strengths(weights: Array) -> Array:
    """Returns each hidden unit's sum of squared weights, in whole steps.

    Draws depend on the order of the units, and those of a symmetric model tie. NumPy and XLA round
    a sum of floats differently, and would break such ties differently. A sum of integers is exact.
    """
    most_steps = 2.0 ** (31 - len(weights).bit_length())
    steps = xp.square(xp.stop_gradient(weights)) * _STEPS_PER_SQUARED_WEIGHT
    return xp.minimum(steps, most_steps).astype(np.int32).sum(0)


@host_or_jit(static_argnums=3)
def _plan_in_order(model: RBM, tiling: Tiling, order: Array, is_plain: bool) -> SplitPlan:
    """Returns the plan whose bits are, from the lowest up, the hidden units in `order`."""
    weights = xp.take(model.weights, order, 1, mode="clip")
    hidden_bias = xp.rows_at(model.hidden_bias, order)
    kernels = []
    feature_places = []
    for group in model.layer.groups():
        # A categorical column that is narrower than its group gets categories that never occur.
        bias = group.take(model.visible_bias, fill=-np.inf)
        columns = ColumnGroup(group.layer, group.take(weights, 0), bias, tiling)
        features = group.features.ravel().astype(np.int32)
        for kernel in _make_kernels(columns, hidden_bias, is_plain):
            kernels.append(kernel)
            feature_places.append(xp.rows_at(features, kernel.places, len(weights)))
    return SplitPlan(
        tiling=tiling,
        kernels=kernels,
        feature_places=xp.concatenate(feature_places),
        hidden_bias=hidden_bias,
        unit_places=xp.argsort(order).astype(np.int32),
        layer=model.layer,
        is_plain=is_plain,
    )


def _make_kernels(columns: ColumnGroup, hidden_bias: Array, is_plain: bool) -> list[GroupKernel]:
    """Returns the kernels for one group: that of its kind, and any for columns out of its range."""
    if is_plain:
        return [plain.PlainKernel(columns)]
    if isinstance(columns.layer, Gaussian):
        return [gaussian.GaussianKernel(columns)]
    if isinstance(columns.layer, Categorical):
        return categorical.make_kernels(columns)
    if columns.tiling.limits.fused:
        return [binary_fused.make_kernel(columns)]
    return binary.make_kernels(columns, hidden_bias)
