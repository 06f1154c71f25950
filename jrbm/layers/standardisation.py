"""The change between the data's own units and the standard ones that all arithmetic uses.

Only Gaussian columns have units. Their standard features are

    z = (I + shear) @ ((v - loc) / scale)

The functions here take any layer, and leave its other columns as they are. So their callers need
not ask which kinds of column a layer has.
"""

import math
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jrbm.layers.base import Layer
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.layout import Group, take_or_fill
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, concrete
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.maths import add_bias, dot, invert_triangle, match_rank

# The least that training may shrink a scale to, as a share of its column's deviation. Repeated
# values would draw the scale to 0, and the density to infinity.
_MIN_SCALE = 0.05
# A dtype holds a column while neighbouring floats near its `loc` are at most so many scales apart.
_MAX_GAP = 2**-3


class CastStates(NamedTuple):
    """States in the working dtype and the data's units.

    Attributes:
        values: The states, shaped `(..., columns)`.
        residue: What the cast rounded off the Gaussian columns, and 0 in the others. It is added
            back once `loc` has been taken away. It is None if the cast lost nothing that matters.
    """

    values: Array
    residue: Array | None = None


# The units of a layer.


def gaussian_group(layer: Layer) -> Group[Gaussian] | None:
    """Returns the columns that have units, or None if there are none."""
    gaussian = layer.part(Gaussian)
    if gaussian is None or gaussian.loc is None:
        return None
    return next(group for group in layer.groups() if group.layer is gaussian)


def with_units(layer: Layer, **leaves: Array | None) -> Layer:
    """Returns the layer with another `loc`, `log_scale` or `shear`, if it has units at all."""
    group = gaussian_group(layer)
    if group is None:
        return layer
    return layer.with_part(group.layer.replace(**leaves))


def without_units(layer: Layer) -> Layer:
    """Returns the layer in standard units, with None for `loc`, `log_scale` and `shear`.

    No sum over states depends on them, so a sum need not carry or differentiate them.
    """
    return with_units(layer, loc=None, log_scale=None, shear=None)


def triangle(layer: Layer) -> Array | None:
    """Returns the unit lower triangle `I + shear`, or None if the layer has no shear."""
    gaussian = layer.part(Gaussian)
    if gaussian is None or gaussian.shear is None:
        return None
    return _unit_triangle(gaussian.shear)


def _unit_triangle(shear: Array) -> Array:
    return xp.tril(shear, -1) + np.eye(len(shear), dtype=shear.dtype)


def origin(layer: Layer, dtype: DTypeLike) -> Array:
    """Returns `loc` for each Gaussian feature, and 0 for each other feature."""
    group = gaussian_group(layer)
    if group is None:
        return np.zeros(layer.num_features, dtype)
    return _scatter(group.layer.loc, group.features[:, 0], layer.num_features)


def log_scales(layer: Layer, dtype: DTypeLike) -> Array:
    """Returns what each column's log density loses on its way to the data's units."""
    group = gaussian_group(layer)
    if group is None:
        return np.zeros(layer.num_columns, dtype)
    return _scatter(group.layer.log_scale, group.columns, layer.num_columns)


def _scatter(values: Array, places: np.ndarray, length: int) -> Array:
    """Returns a last axis of that `length`, with `values` at those `places` and 0 elsewhere."""
    index = np.full(length, len(places))
    index[places] = np.arange(len(places))
    return take_or_fill(values, index)


# From states to features, and back. Features are shaped `(..., features)`.


def to_features(layer: Layer, states: CastStates) -> Array:
    """Returns the standard features of some states."""
    return to_standard_scale(layer, offsets(layer, states))


def to_states(layer: Layer, features: Array) -> Array:
    """Returns the states, in the data's units, that have those standard features."""
    return layer.states(to_data_units(layer, features))


def offsets(layer: Layer, states: CastStates) -> Array:
    """Returns the features of some states in the data's units, less `loc`."""
    features = layer.features(states.values)
    if gaussian_group(layer) is None:
        return features
    centred = add_bias(features, -origin(layer, features.dtype))
    if states.residue is None:
        return centred
    return centred + layer.layout.spread(states.residue)


def to_data_units(layer: Layer, features: Array) -> Array:
    """Returns standard features, or their means, in the data's units."""
    if gaussian_group(layer) is None:
        return features
    return add_bias(to_data_scale(layer, features), origin(layer, features.dtype))


def to_standard_scale(layer: Layer, differences: Array) -> Array:
    """Takes differences of features from the data's units to standard ones."""
    group = gaussian_group(layer)
    if group is None:
        return differences
    log_scale = _scatter(group.layer.log_scale, group.features[:, 0], layer.num_features)
    scaled = differences * match_rank(xp.exp(-log_scale), differences)
    lower = triangle(layer)
    if lower is None:
        return scaled
    return with_features(layer, scaled, dot(group.take(scaled), lower.T))


def to_data_scale(layer: Layer, differences: Array) -> Array:
    """Takes differences of features from standard units back to the data's."""
    group = gaussian_group(layer)
    if group is None:
        return differences
    lower = triangle(layer)
    if lower is not None:
        unsheared = dot(group.take(differences), invert_triangle(lower).T)
        differences = with_features(layer, differences, unsheared)
    log_scale = _scatter(group.layer.log_scale, group.features[:, 0], layer.num_features)
    return differences * match_rank(xp.exp(log_scale), differences)


def with_features(layer: Layer, features: Array, gaussian: Array) -> Array:
    """Returns `features`, with `gaussian` in the place of those of the Gaussian columns."""
    group = gaussian_group(layer)
    if group is None:
        return features
    places = group.features[:, 0]
    is_gaussian = _scatter(np.ones(len(places), bool), places, layer.num_features)
    scattered = _scatter(gaussian, places, layer.num_features)
    return xp.where(match_rank(is_gaussian, features), scattered, features)


# Whether a dtype can hold a column.


def check_resolved(layer: Layer, dtype: DTypeLike, subject: str) -> Array | bool:
    """Raises unless floats of that dtype, in the data's units, can tell a column's values apart.

    An error calls those floats `subject`. A traced layer cannot raise, so the answer is returned.
    """
    group = gaussian_group(layer)
    if group is None or dtype not in (np.float32, np.float64):
        return True
    gaussian = xp.stop_gradient(group.layer)
    gaps = xp.abs(gaussian.loc) * xp.exp(-gaussian.log_scale) * float(np.finfo(np.dtype(dtype)).eps)
    lower = triangle(gaussian)
    if lower is not None:
        gaps = gaps * xp.abs(lower).max(0)
    concrete_gaps = concrete(gaps)
    if concrete_gaps is None:
        return ~(gaps > _MAX_GAP).any()
    if (concrete_gaps > _MAX_GAP).any():
        raise ValueError(
            f"Column {group.columns[concrete_gaps.argmax()]} lies so far from 0 for its scale that "
            f"{subject} in {np.dtype(dtype)} lack the precision to resolve it. Subtract a constant "
            "from the column, as a Schema does, or use float64 in JAX's 64-bit mode."
        )
    return True


def with_resolved_units(layer: Layer, dtype: DTypeLike) -> Layer:
    """Returns the layer, if results of that dtype in its units can be told apart.

    If they cannot it raises, or gives a traced layer a `loc` of NaN.
    """
    group = gaussian_group(layer)
    if group is None:
        return layer
    is_resolved = check_resolved(layer, dtype, "results")
    return with_units(layer, loc=nan_unless(is_resolved, group.layer.loc))


# For training, which steps in the standard units of the layer `start` that it began with.


def with_least_scale(layer: Layer, before: Layer, start: Layer) -> Layer:
    """Returns `layer`, which is one step on from `before`, with no scale far below that of `start`.

    A scale that was already lower is only kept from falling further.
    """
    if gaussian_group(layer) is None:
        return layer
    floor = _gaussian(start).log_scale + math.log(_MIN_SCALE)
    floor = xp.minimum(_gaussian(before).log_scale, floor)
    return with_units(layer, log_scale=xp.maximum(_gaussian(layer).log_scale, floor))


def relative_to(layer: Layer, start: Layer) -> Layer:
    """Returns the layer that gives the same features, for data in the standard units of `start`."""
    if gaussian_group(layer) is None:
        return layer
    absolute = _gaussian(layer)
    reference = _gaussian(start)
    loc = to_standard_scale(reference, absolute.loc - reference.loc)
    log_scale = absolute.log_scale - reference.log_scale
    shear = None
    if absolute.shear is not None:
        undo_reference = invert_triangle(_unit_triangle(reference.shear))
        shear = _compose_shears(absolute.shear, log_scale, undo_reference)
    return with_units(layer, loc=loc, log_scale=log_scale, shear=shear)


def absolute_from(layer: Layer, start: Layer) -> Layer:
    """Returns the layer for data in its own units. It undoes `relative_to`."""
    if gaussian_group(layer) is None:
        return layer
    relative = _gaussian(layer)
    reference = _gaussian(start)
    loc = reference.loc + to_data_scale(reference, relative.loc)
    log_scale = relative.log_scale + reference.log_scale
    shear = None
    if relative.shear is not None:
        shear = _compose_shears(relative.shear, relative.log_scale, _unit_triangle(reference.shear))
    return with_units(layer, loc=loc, log_scale=log_scale, shear=shear)


def _compose_shears(shear: Array, log_ratios: Array, lower: Array) -> Array:
    """Returns the shear of `(I + shear) @ D⁻¹ @ lower @ D`, where `D = diag(exp(log_ratios))`."""
    ratios = xp.exp(log_ratios)[None]
    return xp.tril(dot(_unit_triangle(shear) / ratios, lower) * ratios, -1)


def _gaussian(layer: Layer) -> Gaussian:
    """Returns the Gaussian columns of a layer that is known to have some."""
    gaussian = layer.part(Gaussian)
    assert gaussian is not None
    return gaussian
