"""Checks of a model's shapes and values."""

from typing import Any

import jax
import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.base import Layer, check_layer
from jrbm.model.rbm import LAYER_FIELDS, PARAMETER_FIELDS, RBM, map_layers, swap_layers
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, as_array, concrete, select
from jrbm.runtime.checks import first_index, nan_unless
from jrbm.runtime.compiling import host_or_jit, public_function
from jrbm.runtime.machine import check_memory


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(path[-1].name, leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def check_shapes(params: RBM) -> RBM:
    """`params` with fields that are arrays of matching shapes, each in its own dtype."""
    if not isinstance(params, RBM):
        raise ValueError(
            f"params must be a jrbm.RBM, but is a {type(params).__name__}. Build one with "
            "jrbm.RBM(weights, visible_bias, hidden_bias); a random function takes its key first."
        )
    params = params.replace(
        **{name: as_array(getattr(params, name), name) for name in PARAMETER_FIELDS}
    )
    shape = params.weights.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"weights has shape {shape}, but must be a (visible, hidden) matrix with at "
            "least one unit in each layer. For a batch of models, use jax.vmap."
        )
    for name in PARAMETER_FIELDS[1:]:
        if (bias := getattr(params, name)).ndim != 1:
            raise ValueError(
                f"{name} has shape {bias.shape}, but must be a vector. Flatten it with ravel()."
            )
    expected = params.visible_bias.shape + params.hidden_bias.shape
    if shape != expected:
        remedy = (
            "It looks transposed: pass weights.T."
            if shape == expected[::-1]
            else "Give visible_bias one entry for each row, and hidden_bias one for each column."
        )
        raise ValueError(
            f"weights has shape {shape}, but visible_bias and hidden_bias call for {expected}. "
            + remedy
        )
    if params.connections is not None and params.connections.shape != shape:
        raise ValueError(
            f"connections has shape {params.connections.shape}, but must hold True or False for "
            f"each weight: {shape}. For example, pass params.weights != 0."
        )
    for name, count, axis in zip(LAYER_FIELDS, shape, ("row", "column"), strict=True):
        if name not in vars(params):
            continue
        layer = check_layer(getattr(params, name), name)
        if layer.num_features != count:
            raise ValueError(
                f"weights has {count} {axis}s, but the {layer.num_columns} columns of {layer} have "
                f"{layer.num_features} features. Give the weights and {name}_bias a {axis} for "
                "each feature: one for each category of a categorical column, and one for any "
                "other."
            )
        params = params.replace(**{name: layer})
    check_sides(params.layer, params.hidden_layer)
    return params


def check_sides(visible: Layer, hidden: Layer) -> None:
    if not all(run.kind.may_be_visible for run in visible.segments):
        raise ValueError(
            f"{visible} cannot be the visible layer: rectified units serve only as hidden ones. "
            "Pass it as hidden=, and use Gaussian for real-valued data."
        )
    if not (visible.layout.is_discrete or hidden.layout.is_discrete):
        raise ValueError(
            f"Both {visible} and {hidden} hold real numbers, so the model has no discrete layer to "
            "sum over. Make one of them all Binary or Categorical."
        )


def check_params(params: RBM) -> RBM:
    """`params`, checked and cast to the working dtype. What is concrete is now on the host."""
    params = mask_weights(check_shapes(params))
    wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(params))
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)

    def cast(path: Any, leaf: Array) -> Array:
        if (values := concrete(leaf)) is None:
            return leaf.astype(dtype)
        _check_finite(values, path[-1].name, dtype)
        return values.astype(dtype, copy=False)

    params = jax.tree.map_with_path(cast, params)
    for name, layer in zip(PARAMETER_FIELDS[1:], (params.layer, params.hidden_layer), strict=True):
        if (
            xp.is_host(bias := getattr(params, name))
            and not (fine := _has_states(layer, bias)).all()
        ):
            raise ValueError(
                f"Every {name} of column {fine.argmin()} is -inf, which leaves it no state. A "
                "categorical column needs at least one finite bias, and a real one its only one."
            )
    if xp.is_host(params):
        return params
    # Every result depends on a bias, so the weights need no copy.
    return params.replace(**_biases_or_nan(params))


def _check_finite(values: np.ndarray, name: str, dtype: np.dtype) -> None:
    values = values.astype(np.float64 if values.itemsize > 4 else np.float32, copy=False)
    valid = np.abs(values) <= np.finfo(dtype).max
    if name in PARAMETER_FIELDS[1:]:
        valid |= np.isneginf(values)
    if not valid.all():
        raise ValueError(
            f"{name}{first_index(~valid)} is {str(values[~valid][0]).replace('nan', 'NaN')}, but "
            f"parameters must be finite in {dtype} (only a bias may be -inf). If training "
            "diverged, lower the learning rate. For a unit that is always on, use a bias of 30."
        )


def _has_states(layer: Layer, bias: Array) -> Array:
    """For each column, whether its biases of -inf leave it a distribution."""
    if layer.layout.is_binary:
        return np.True_
    allowed = xp.concatenate([bias > -np.inf, np.array([True, False])])[layer.layout.choices].any(1)
    starts = np.cumsum(layer.layout.widths) - layer.layout.widths
    return allowed & (~layer.layout.real | (bias[starts] > -np.inf))


@host_or_jit
def _biases_or_nan(params: RBM) -> dict[str, Array]:
    leaves = [
        xp.maximum(x, 0) if name in PARAMETER_FIELDS[1:] else x for name, x in _named_leaves(params)
    ]
    # Zero times anything but a finite number is NaN. One sum compiles faster than many tests.
    valid = (0 * xp.concatenate([leaf.ravel() for leaf in xp.stop_gradient(leaves)])).sum() == 0
    valid &= _has_states(params.layer, params.visible_bias).all()
    valid &= _has_states(params.hidden_layer, params.hidden_bias).all()
    return {name: nan_unless(valid, getattr(params, name)) for name in PARAMETER_FIELDS[1:]}


def with_resolved_units(params: RBM, *sides: str) -> RBM:
    """Checked `params`, for a caller that gives states or means of those layers."""
    names = [side for side in sides if side in vars(params)]
    dtype = params.weights.dtype
    return params.replace(
        **{n: standardisation.with_resolved_units(getattr(params, n), dtype) for n in names}
    )


def without_units(params: RBM) -> RBM:
    return map_layers(standardisation.without_units, params)


def check_finite_biases(params: RBM, caller: str) -> RBM:
    """Checked `params` that have no bias of -inf."""
    biases = [concrete(params.visible_bias), concrete(params.hidden_bias)]
    for name, values in zip(PARAMETER_FIELDS[1:], biases, strict=True):
        if values is not None and np.isneginf(values).any():
            raise ValueError(
                f"{name}{first_index(np.isneginf(values))} is -inf, but {caller} needs finite "
                "biases. A bias of -30 also keeps a unit off."
            )
    valid = xp.isfinite(xp.concatenate([params.visible_bias, params.hidden_bias])).all()
    return jax.tree.map(lambda field: nan_unless(valid, field), params)


def check_room(params: RBM, count: int, name: str) -> None:
    """Refuses more states, or chains, than the device can hold with their working copies."""
    size = 3 * count * (sum(params.weights.shape) + 2) * params.weights.dtype.itemsize
    check_memory(size, f"{name}={count:,}", "Ask for fewer at a time.")


def mask_weights(params: RBM) -> RBM:
    """`params`, or a gradient in its form, with 0 for each weight outside its connections."""
    if params.connections is None:
        return params
    return params.replace(weights=select(params.connections, params.weights, False))


@public_function
def transpose(params: RBM) -> RBM:
    """The same model with its layers swapped. It has the same log Z. Rectified units cannot move.

    Example:
        >>> import jax, jrbm
        >>> jrbm.transpose(jrbm.init(jax.random.key(0), 5, 3)).weights.shape
        (3, 5)
    """
    params = check_params(params)
    check_sides(params.hidden_layer, params.layer)
    return swap_layers(params)
