"""Checks of a model's shapes and values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import ArrayLike, as_array, checks, concrete, first_index, nan_unless
from jrbm._layers import Layer, check_layer
from jrbm._model.rbm import FIELDS, RBM


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(path[-1].name, leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def check_shapes(params: RBM) -> RBM:
    """`params` with fields that are arrays of matching shapes, each in its own dtype."""
    if not isinstance(params, RBM):
        raise ValueError(
            f"params must be a jrbm.RBM, but is a {type(params).__name__}. Build one with "
            "jrbm.RBM(weights, visible_bias, hidden_bias); a random function takes its key first."
        )
    params = params.replace(**{name: as_array(getattr(params, name), name) for name in FIELDS})
    shape = params.weights.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"weights has shape {shape}, but must be a (visible, hidden) matrix with at "
            "least one unit in each layer. For a batch of models, use jax.vmap."
        )
    for name in FIELDS[1:]:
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
    if params.visible is None:
        return params
    layer = check_layer(params.visible, "visible")
    if layer.num_features != shape[0]:
        raise ValueError(
            f"weights has {shape[0]} rows, but the {layer.num_columns} columns of {layer} have "
            f"{layer.num_features} features. Give the weights and visible_bias a row for each "
            "feature: one for each category of a categorical column, and one for any other column."
        )
    return params.replace(visible=layer)


def check_params(params: RBM) -> RBM:
    """`params`, checked and cast to the working dtype."""
    params = check_shapes(params)
    leaves = _named_leaves(params)
    wide = any(leaf.dtype == np.float64 for _, leaf in leaves)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)
    known = [(name, values) for name, leaf in leaves if (values := concrete(leaf)) is not None]
    for name, values in known:
        _check_finite(values, name, dtype)
        if name == "visible_bias" and not params.layer.is_binary and np.isneginf(values).any():
            _check_normalisable(params.layer, values)
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), params)
    return params if len(known) == len(leaves) else _nan_if_invalid(params)


def _check_finite(values: np.ndarray, name: str, dtype: np.dtype) -> None:
    values = values.astype(np.float64 if values.itemsize > 4 else np.float32, copy=False)
    valid = np.abs(values) <= np.finfo(dtype).max
    if name in FIELDS[1:]:
        valid |= np.isneginf(values)
    if not valid.all():
        raise ValueError(
            f"{name}{first_index(~valid)} is {str(values[~valid][0]).replace('nan', 'NaN')}, but "
            f"parameters must be finite in {dtype} (only a bias may be -inf). If training "
            "diverged, lower the learning rate. For a unit that is always on, use a bias of 30."
        )


def _is_normalisable(layer: Layer, bias: jax.Array) -> jax.Array:
    """For each column, whether its biases of -inf leave it a distribution."""
    return jnp.isfinite(layer.normaliser(jnp.where(jnp.isneginf(bias), bias, 0)))


def _check_normalisable(layer: Layer, bias: np.ndarray) -> None:
    with jax.ensure_compile_time_eval():
        valid = np.asarray(_is_normalisable(layer, jnp.asarray(bias, np.float32)))
    if not valid.all():
        raise ValueError(
            f"Every visible_bias of column {valid.argmin()} is -inf, which leaves it no state. "
            "A categorical column needs at least one finite bias, and a Gaussian one its only one."
        )


@jax.jit
def _nan_if_invalid(params: RBM) -> RBM:
    leaves = [jnp.maximum(x, 0) if name in FIELDS[1:] else x for name, x in _named_leaves(params)]
    # Zero times anything but a finite number is NaN. One sum compiles faster than many tests.
    valid = (0 * jnp.concatenate([leaf.ravel() for leaf in leaves])).sum() == 0
    if not params.layer.is_binary:
        valid &= _is_normalisable(params.layer, params.visible_bias).all()
    # Every result depends on a bias, so the weights need no copy.
    return params.replace(**{n: nan_unless(valid, getattr(params, n)) for n in FIELDS[1:]})


def check_finite_biases(params: RBM, caller: str) -> RBM:
    """Checked `params` that have no bias of -inf."""
    biases = [concrete(params.visible_bias), concrete(params.hidden_bias)]
    for name, values in zip(FIELDS[1:], biases, strict=True):
        if values is not None and np.isneginf(values).any():
            raise ValueError(
                f"{name}{first_index(np.isneginf(values))} is -inf, but {caller} needs finite "
                "biases. A bias of -30 also keeps a unit off."
            )
    if all(values is not None for values in biases):
        return params
    valid = jnp.isfinite(jnp.concatenate([params.visible_bias, params.hidden_bias])).all()
    return jax.tree.map(lambda field: nan_unless(valid, field), params)


def check_room(params: RBM, count: int, name: str) -> None:
    """Refuses more states, or chains, than the device can hold with their working copies."""
    size = 3 * count * (sum(params.weights.shape) + 2) * params.weights.dtype.itemsize
    checks.check_memory(size, f"{name}={count:,}", "Ask for fewer at a time.")


def check_connections(params: RBM, connections: ArrayLike | None) -> np.ndarray | None:
    if connections is None:
        return None
    mask, shape = concrete(as_array(connections, "connections")), check_shapes(params).weights.shape
    if mask is None:
        raise ValueError(
            "connections is traced, but must be concrete. Make it outside jit, and close over it."
        )
    if mask.shape != shape or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"connections has shape {mask.shape} and dtype {mask.dtype}, but must hold True or "
            f"False for each weight: {shape}. For example, pass params.weights != 0."
        )
    return mask.astype(bool)


def connected(params: RBM, connections: ArrayLike | None) -> RBM:
    """With 0 for each weight outside the connections."""
    if connections is None:
        return params
    return params.replace(weights=checks.select(connections, params.weights, False))


def check_binary(params: RBM, caller: str) -> RBM:
    """`params`, checked, for a caller that can express only binary units."""
    if not (params := check_params(params)).layer.is_binary:
        raise ValueError(
            f"{caller} can express only binary units, but the visible layer is {params.layer}. "
            "Use the model as it is, or keep it with jrbm.save."
        )
    return params
