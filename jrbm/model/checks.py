"""Checks of the model that a user passes. Every public function begins with `check_params`.

Shapes are always checked. A bad value raises if it is concrete, and if it is traced it makes the
biases NaN, and so every result.
"""

import jax
import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.base import Layer, check_layer
from jrbm.model.rbm import BIAS_FIELDS, LAYER_FIELDS, RBM
from jrbm.runtime import meshes, xp
from jrbm.runtime.arrays import Array, as_array, concrete, select, to_host
from jrbm.runtime.checks import first_index, nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.machine import check_memory

# A state is held about this many times over while it is being drawn.
_WORKING_COPIES = 3
_FOR_AN_ISING_MODEL = (
    "This function takes a jrbm.RBM, but got an Ising model, which has functions of its own. Exact "
    "ones: jrbm.ising.log_partition, ising.log_prob, ising.energy, ising.means, ising.covariance, "
    "ising.entropy, ising.sample, and for the most probable states ising.lowest. At any size: "
    "ising.anneal for log Z, samples and means, and ising.estimate_lowest. To learn one, use "
    "ising.fit, and for an RBM with its distribution, jrbm.from_ising."
)


def check_params(params: RBM) -> RBM:
    """Returns the model checked, in the working dtype, and with 0 outside its connections.

    Its concrete leaves are in NumPy. It keeps its connections and its schema.
    """
    params = mask_weights(meshes.replicated(check_shapes(params)))
    named_leaves, structure = jax.tree.flatten_with_path(params)
    is_wide = any(leaf.dtype == np.float64 for _, leaf in named_leaves)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)
    leaves = [_cast_leaf(leaf, path[-1].name, dtype) for path, leaf in named_leaves]
    params = jax.tree.unflatten(structure, leaves)

    _check_has_states(params.layer, params.visible_bias, "visible_bias")
    _check_has_states(params.hidden_layer, params.hidden_bias, "hidden_bias")
    if xp.is_host(leaves):
        return params
    # Every result depends on a bias, so the weights need no copy.
    visible_bias, hidden_bias = _biases_or_nan(params)
    return params.replace(visible_bias=visible_bias, hidden_bias=hidden_bias)


def check_shapes(params: RBM) -> RBM:
    """Returns the model with leaves that are arrays, and raises unless their shapes agree."""
    if hasattr(params, "couplings") and hasattr(params, "edges"):
        raise ValueError(_FOR_AN_ISING_MODEL)
    if not isinstance(params, RBM):
        raise ValueError(
            f"params must be a jrbm.RBM, but is a {type(params).__name__}. Build one with "
            "jrbm.RBM(weights, visible_bias, hidden_bias); a random function takes its key first."
        )
    weights = as_array(params.weights, "weights")
    visible_bias = as_array(params.visible_bias, "visible_bias")
    hidden_bias = as_array(params.hidden_bias, "hidden_bias")
    _check_parameter_shapes(weights.shape, visible_bias.shape, hidden_bias.shape)
    if params.connections is not None:
        _check_connections_shape(params.connections.shape, weights.shape)
    num_rows, num_columns = weights.shape
    params = params.replace(
        weights=weights,
        visible_bias=visible_bias,
        hidden_bias=hidden_bias,
        visible=_check_layer_size(params.visible, "visible", num_rows, "row"),
        hidden=_check_layer_size(params.hidden, "hidden", num_columns, "column"),
    )
    check_sides(params.layer, params.hidden_layer)
    return params


def _check_parameter_shapes(
    weights: tuple[int, ...], visible_bias: tuple[int, ...], hidden_bias: tuple[int, ...]
) -> None:
    if len(weights) != 2 or 0 in weights:
        raise ValueError(
            f"weights has shape {weights}, but must be a (visible, hidden) matrix with at "
            "least one unit in each layer. For a batch of models, use jax.vmap."
        )
    for name, shape in [("visible_bias", visible_bias), ("hidden_bias", hidden_bias)]:
        if len(shape) != 1:
            raise ValueError(
                f"{name} has shape {shape}, but must be a vector. Flatten it with ravel()."
            )
    expected = visible_bias + hidden_bias
    if weights == expected:
        return
    if weights == expected[::-1]:
        remedy = "It looks transposed: pass weights.T."
    else:
        remedy = "Give visible_bias one entry for each row, and hidden_bias one for each column."
    raise ValueError(
        f"weights has shape {weights}, but visible_bias and hidden_bias call for {expected}. "
        + remedy
    )


def _check_connections_shape(connections: tuple[int, ...], weights: tuple[int, ...]) -> None:
    if connections == weights:
        return
    if connections == weights[::-1]:
        remedy = "It looks transposed: pass connections.T."
    else:
        remedy = (
            "For example, pass params.weights != 0. A categorical column needs an entry for each "
            "of its categories."
        )
    raise ValueError(
        f"connections has shape {connections}, but must hold True or False for each weight: "
        f"{weights}. {remedy}"
    )


def _check_layer_size(layer: Layer | None, name: str, count: int, axis: str) -> Layer | None:
    """Returns a checked layer, which must have a feature for each row or column of the weights."""
    if layer is None:
        return None
    layer = check_layer(layer, name)
    if layer.num_features != count:
        raise ValueError(
            f"weights has {count} {axis}s, but the {layer.num_columns} columns of {layer} have "
            f"{layer.num_features} features. Give the weights and {name}_bias a {axis} for each "
            "feature: one for each category of a categorical column, and one for any other."
        )
    return layer


def check_sides(visible: Layer, hidden: Layer) -> None:
    """Raises unless the two layers can make a model."""
    if not visible.layout.may_be_visible:
        raise ValueError(
            f"{visible} cannot be the visible layer: rectified units serve only as hidden ones. "
            "Pass it as hidden=, and use Gaussian for real-valued data."
        )
    if not (visible.layout.is_discrete or hidden.layout.is_discrete):
        raise ValueError(
            f"Both {visible} and {hidden} hold real numbers, so the model has no discrete layer to "
            "sum over. Make one of them all Binary or Categorical."
        )


def mask_weights(params: RBM) -> RBM:
    """Returns a model, or a gradient in its form, with 0 for the weights it does not connect."""
    if params.connections is None:
        return params
    return params.replace(weights=select(params.connections, to_host(params.weights), False))


def _cast_leaf(leaf: Array, name: str, dtype: np.dtype) -> Array:
    """Casts a leaf to the working dtype. A concrete one goes to NumPy, and must be finite."""
    values = concrete(leaf)
    if values is None:
        return leaf.astype(dtype)
    # They are compared before the cast, which could overflow.
    floats = values.astype(np.float64 if values.itemsize > 4 else np.float32, copy=False)
    is_valid = xp.abs(floats) <= np.finfo(dtype).max
    if name in BIAS_FIELDS:
        is_valid |= floats == -np.inf
    if not is_valid.all():
        bad = str(floats[~is_valid][0]).replace("nan", "NaN")
        raise ValueError(
            f"{name}{first_index(~is_valid)} is {bad}, but parameters must be finite in {dtype} "
            "(only a bias may be -inf). If training diverged, lower the learning rate. For a unit "
            "that is always on, use a bias of 30."
        )
    return values.astype(dtype, copy=False)


def _check_has_states(layer: Layer, bias: Array, name: str) -> None:
    """Raises if a concrete bias is -inf for all that some column could hold."""
    if layer.layout.is_binary or not isinstance(bias, np.ndarray):
        return
    has_states = _has_states(layer, bias)
    if not has_states.all():
        raise ValueError(
            f"Every {name} of column {has_states.argmin()} is -inf, which leaves it no state. A "
            "categorical column needs at least one finite bias, and a real one its only one."
        )


def _has_states(layer: Layer, bias: Array) -> Array:
    """Returns whether each column keeps a distribution, in spite of any biases of -inf."""
    layout = layer.layout
    can_be_on = bias > -np.inf
    # After the features, `choices` names a state that turns none on, and then padding.
    is_allowed = xp.concatenate([can_be_on, np.array([True, False])])[layout.choices]
    return xp.where(layout.real, can_be_on[layout.starts], is_allowed.any(1))


@host_or_jit
def _biases_or_nan(params: RBM) -> tuple[Array, Array]:
    """Returns the two biases, which are NaN if any value in the model is bad."""
    constant = xp.stop_gradient(params)
    # A bias may be -inf.
    must_be_finite = constant.replace(
        visible_bias=xp.maximum(constant.visible_bias, 0),
        hidden_bias=xp.maximum(constant.hidden_bias, 0),
    )
    values = xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(must_be_finite)])
    # Zero times anything but a finite number is NaN. One sum compiles faster than many tests.
    is_valid = (0 * values).sum() == 0
    if not params.layer.layout.is_binary:
        is_valid = is_valid & _has_states(params.layer, params.visible_bias).all()
    if not params.hidden_layer.layout.is_binary:
        is_valid = is_valid & _has_states(params.hidden_layer, params.hidden_bias).all()
    return nan_unless(is_valid, params.visible_bias), nan_unless(is_valid, params.hidden_bias)


def check_finite_biases(params: RBM, caller: str) -> RBM:
    """Refuses a bias of -inf in a checked model. If one is traced, every leaf becomes NaN."""
    for name in BIAS_FIELDS:
        bias = concrete(getattr(params, name))
        if bias is not None and np.isneginf(bias).any():
            raise ValueError(
                f"{name}{first_index(np.isneginf(bias))} is -inf, but {caller} needs finite "
                "biases. A bias of -30 also keeps a unit off."
            )
    is_valid = xp.isfinite(xp.concatenate([params.visible_bias, params.hidden_bias])).all()
    return jax.tree.map(lambda leaf: nan_unless(is_valid, leaf), params)


def check_room(params: RBM, count: int, name: str, copies: int = _WORKING_COPIES) -> None:
    """Refuses more states, or chains, than the device can hold so many `copies` of.

    `name` is the option that asks for them.
    """
    # A state has its features, and a seed of two words.
    bytes_per_state = (sum(params.weights.shape) + 2) * params.weights.dtype.itemsize
    num_bytes = copies * count * bytes_per_state
    check_memory(num_bytes, f"{name}={count:,}", "Ask for fewer at a time.")


def with_resolved_units(params: RBM, *sides: str) -> RBM:
    """Returns a checked model, for a function that gives states or means in the data's units.

    `sides` names their layers, "visible" or "hidden". If the working dtype cannot tell a Gaussian
    column's results apart, it raises, or gives a traced column a `loc` of NaN.
    """
    for side in sides:
        layer = getattr(params, side)
        if layer is not None:
            resolved = standardisation.with_resolved_units(layer, params.weights.dtype)
            params = params.replace(**{side: resolved})
    return params


def without_units(params: RBM) -> RBM:
    """Returns the model in standard units, with none of the leaves that no sum depends on."""
    for side in LAYER_FIELDS:
        layer = getattr(params, side)
        if layer is not None:
            params = params.replace(**{side: standardisation.without_units(layer)})
    return params
