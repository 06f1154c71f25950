"""The change between the data's own units and the standard ones that all arithmetic uses.

Only Gaussian columns have units: `z = (I + shear) @ ((v - loc) / scale)`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.layout import Group, take_or_fill
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, concrete
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.maths import add_bias, dot, invert_triangle, match_rank

# Of a column's deviation. Repeated values would draw its scale to 0, and the density to infinity.
_LEAST_SCALE = 0.05
# In scales: the widest gap between neighbouring floats at which a dtype still holds a column.
_WIDEST_GAP = 2**-3


class CastStates(NamedTuple):
    """States in the working dtype, and what the cast took from them, if that could matter."""

    values: Array
    residue: Array | None = None


def gaussian_group(layer: Layer) -> Group | None:
    """Its Gaussian columns, if they have units."""
    part = layer.part(Gaussian)
    if part is None or part.loc is None:
        return None
    return next(group for group in layer.groups() if group.layer is part)


def _changed(layer: Layer, change: Callable[[Gaussian], dict[str, Any]]) -> Layer:
    group = gaussian_group(layer)
    return layer if group is None else layer.with_part(group.layer.replace(**change(group.layer)))


def without_units(layer: Layer) -> Layer:
    """No sum depends on them."""
    return _changed(layer, lambda part: dict.fromkeys(part.leaf_shapes()))


def widen(values: Array, places: np.ndarray, count: int) -> Array:
    """`count` entries, with `values` at those places and 0 elsewhere."""
    index = np.full(count, len(places))
    index[places] = np.arange(len(places))
    return take_or_fill(values, index)


def _by_feature(layer: Layer, group: Group, values: Array) -> Array:
    return widen(values, group.features[:, 0], layer.num_features)


def triangle(layer: Layer) -> Array | None:
    """`I + shear`, or None if there is no shear."""
    part = layer.part(Gaussian)
    if part is None or part.shear is None:
        return None
    return xp.tril(part.shear, -1) + np.eye(part.num_columns, dtype=part.shear.dtype)


def with_features(layer: Layer, x: Array, gaussian: Array) -> Array:
    """`x`, with other entries for the Gaussian features."""
    places = gaussian_group(layer).features[:, 0]  # type: ignore[union-attr]
    is_own = widen(np.ones(len(places), bool), places, layer.num_features)
    return xp.where(match_rank(is_own, x), widen(gaussian, places, layer.num_features), x)


def shrink(layer: Layer, x: Array) -> Array:
    """Differences of features in the data's units, in standard ones."""
    if (group := gaussian_group(layer)) is None:
        return x
    x = x * match_rank(xp.exp(-_by_feature(layer, group, group.layer.log_scale)), x)
    matrix = triangle(layer)
    return x if matrix is None else with_features(layer, x, dot(group.take(x), matrix.T))


def stretch(layer: Layer, z: Array) -> Array:
    """The inverse of `shrink`."""
    if (group := gaussian_group(layer)) is None:
        return z
    if (matrix := triangle(layer)) is not None:
        z = with_features(layer, z, dot(group.take(z), invert_triangle(matrix).T))
    return z * match_rank(xp.exp(_by_feature(layer, group, group.layer.log_scale)), z)


def origin(layer: Layer, dtype: Any) -> Array:
    """The features, in the data's units, whose standard ones are 0."""
    if (group := gaussian_group(layer)) is None:
        return np.zeros(layer.num_features, dtype)
    return _by_feature(layer, group, group.layer.loc)


def log_scales(layer: Layer, dtype: Any) -> Array:
    """For each column, what a log density loses on its way to the data's units."""
    if (group := gaussian_group(layer)) is None:
        return np.zeros(layer.num_columns, dtype)
    return widen(group.layer.log_scale, group.columns, layer.num_columns)


def offsets(layer: Layer, states: CastStates) -> Array:
    """Features in the data's units, less `loc`. A column is centred before its rounding counts."""
    features = layer.features(states.values)
    if gaussian_group(layer) is None:
        return features
    features = add_bias(features, -origin(layer, features.dtype))
    return features if states.residue is None else features + layer.layout.spread(states.residue)


def to_features(layer: Layer, states: CastStates) -> Array:
    return shrink(layer, offsets(layer, states))


def to_data_units(layer: Layer, features: Array) -> Array:
    if gaussian_group(layer) is None:
        return features
    return add_bias(stretch(layer, features), origin(layer, features.dtype))


def to_states(layer: Layer, features: Array) -> Array:
    return layer.states(to_data_units(layer, features))


def check_resolved(layer: Layer, dtype: Any, subject: str) -> Any:
    """Raises unless numbers of that dtype can tell a column's values apart. Traced, it says so."""
    if (group := gaussian_group(layer)) is None or dtype not in (np.float32, np.float64):
        return True
    part = xp.stop_gradient(group.layer)
    gaps = abs(part.loc) * xp.exp(-part.log_scale) * float(np.finfo(dtype).eps)
    gaps = gaps if (matrix := triangle(part)) is None else gaps * abs(matrix).max(0)
    if (known := concrete(gaps)) is None:
        return ~(gaps > _WIDEST_GAP).any()
    if (known > _WIDEST_GAP).any():
        raise ValueError(
            f"Column {group.columns[known.argmax()]} lies so far from 0 for its scale that "
            f"{subject} in {np.dtype(dtype)} lack the precision to resolve it. Subtract a constant "
            "from the column, as a Schema does, or use float64 in JAX's 64-bit mode."
        )
    return True


def with_resolved_units(layer: Layer, dtype: Any) -> Layer:
    """The layer, if results in its units can be told apart. If not, a traced one gives NaN."""
    valid = check_resolved(layer, dtype, "results")
    return _changed(layer, lambda part: {"loc": nan_unless(valid, part.loc)})


def with_units(layer: Layer, **leaves: Array) -> Layer:
    return _changed(layer, lambda _: leaves)


def with_least_scale(layer: Layer, before: Layer, start: Layer) -> Layer:
    """`layer` after a step from `before`, with no scale far below that of `start`."""

    def floored(part: Gaussian) -> dict[str, Array]:
        least = start.part(Gaussian).log_scale + math.log(_LEAST_SCALE)
        floor = xp.minimum(before.part(Gaussian).log_scale, least)
        return {"log_scale": xp.maximum(part.log_scale, floor)}

    return _changed(layer, floored)


def relative_to(layer: Layer, start: Layer) -> Layer:
    """The layer, for data that is in the standard units of `start`."""

    def relative(part: Gaussian) -> dict[str, Array]:
        other = start.part(Gaussian)
        leaves = {"loc": shrink(other, part.loc - other.loc)}
        leaves["log_scale"] = part.log_scale - other.log_scale
        if (own := triangle(part)) is not None:
            ratios = xp.exp(leaves["log_scale"])[None]
            leaves["shear"] = xp.tril(
                dot(own / ratios, invert_triangle(triangle(other))) * ratios, -1
            )
        return leaves

    return _changed(layer, relative)


def absolute_from(layer: Layer, start: Layer) -> Layer:
    """The inverse of `relative_to`."""

    def absolute(part: Gaussian) -> dict[str, Array]:
        other = start.part(Gaussian)
        leaves = {"loc": other.loc + stretch(other, part.loc)}
        leaves["log_scale"] = part.log_scale + other.log_scale
        if (own := triangle(part)) is not None:
            ratios = xp.exp(part.log_scale)[None]
            leaves["shear"] = xp.tril(dot(own / ratios, triangle(other)) * ratios, -1)
        return leaves

    return _changed(layer, absolute)
