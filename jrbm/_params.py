"""The parameters: their container, their checks and their symmetries."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import GetAttrKey

from jrbm._checks import as_array, concrete, first_index, nan_unless
from jrbm._layer import add_bias, dot

FIELDS = ("weights", "visible_bias", "hidden_bias")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RBM:
    """A binary restricted Boltzmann machine, with energy `-v·W·h - b·v - c·h`.

    It is a pytree, so it passes through `jit`, `grad`, `vmap` and optax. A field given as a list
    becomes an array. Shapes and values are checked by the functions that take the model.

    Attributes:
        weights: `W`, shaped `(V, H)`.
        visible_bias: `b`, shaped `(V,)`. A bias of -inf is a unit that is never on.
        hidden_bias: `c`, shaped `(H,)`.

    Example:
        >>> import jrbm
        >>> jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        RBM(2 visible × 2 hidden, float32, weights from -2 to 3)
    """

    weights: jax.Array
    visible_bias: jax.Array
    hidden_bias: jax.Array

    def __post_init__(self) -> None:
        for name in FIELDS:
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, jnp.asarray(as_array(value, name), float))

    def __repr__(self) -> str:
        weights, visible_bias, hidden_bias = fields = [getattr(self, name) for name in FIELDS]
        if not all(isinstance(field, jax.Array | np.ndarray) for field in fields):
            return f"RBM({weights!r}, {visible_bias!r}, {hidden_bias!r})"
        if weights.ndim != 2 or weights.shape != visible_bias.shape + hidden_bias.shape:
            return f"RBM(shapes {weights.shape}, {visible_bias.shape}, {hidden_bias.shape})"
        summary = f"{weights.shape[0]} visible × {weights.shape[1]} hidden, {weights.dtype}"
        if (values := concrete(weights)) is not None and values.size:
            summary += f", weights from {float(values.min()):.3g} to {float(values.max()):.3g}"
        return f"RBM({summary})"


def _rebuild(_: None, leaves: Any) -> RBM:
    # JAX rebuilds trees around placeholders, lists among them, which must stay as they are.
    params = object.__new__(RBM)
    params.__dict__.update(zip(FIELDS, leaves, strict=True))
    return params


jax.tree_util.register_pytree_with_keys(
    RBM,
    lambda params: ([(GetAttrKey(name), getattr(params, name)) for name in FIELDS], None),
    _rebuild,
)


def check_shapes(params: RBM) -> RBM:
    """`params` with fields that are arrays of matching shapes, each in its own dtype."""
    if not isinstance(params, RBM):
        raise ValueError(
            f"params must be a jrbm.RBM, but is a {type(params).__name__}. Build one with "
            "jrbm.RBM(weights, visible_bias, hidden_bias); a random function takes its key first."
        )
    weights, visible_bias, hidden_bias = (as_array(getattr(params, n), n) for n in FIELDS)
    if weights.ndim != 2 or 0 in weights.shape:
        raise ValueError(
            f"weights has shape {weights.shape}, but must be a (visible, hidden) matrix with at "
            "least one unit in each layer. For a batch of models, use jax.vmap."
        )
    for name, bias in (("visible_bias", visible_bias), ("hidden_bias", hidden_bias)):
        if bias.ndim != 1:
            raise ValueError(
                f"{name} has shape {bias.shape}, but must be a vector. Flatten it with ravel()."
            )
    expected = visible_bias.shape + hidden_bias.shape
    if weights.shape != expected:
        remedy = (
            "It looks transposed: pass weights.T."
            if weights.shape == expected[::-1]
            else "Give visible_bias one entry for each row, and hidden_bias one for each column."
        )
        raise ValueError(
            f"weights has shape {weights.shape}, but visible_bias and hidden_bias call for "
            f"{expected}. {remedy}"
        )
    return _rebuild(None, (weights, visible_bias, hidden_bias))


def check_params(params: RBM) -> RBM:
    """`params`, checked and cast to the working dtype."""
    params = check_shapes(params)
    fields = jax.tree.leaves(params)
    wide = any(field.dtype == np.float64 for field in fields)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)
    values = [concrete(field) for field in fields]
    for name, field in zip(FIELDS, values, strict=True):
        if field is not None:
            _check_finite(field, name, dtype)
    params = jax.tree.map(lambda field: jnp.asarray(field, dtype), params)
    return _nan_if_invalid(params) if any(field is None for field in values) else params


def _check_finite(values: np.ndarray, name: str, dtype: np.dtype) -> None:
    values = values.astype(np.float64 if values.itemsize > 4 else np.float32, copy=False)
    valid = np.abs(values) <= np.finfo(dtype).max
    if name != "weights":
        valid |= np.isneginf(values)
    if not valid.all():
        raise ValueError(
            f"{name}{first_index(~valid)} is {str(values[~valid][0]).replace('nan', 'NaN')}, but "
            f"parameters must be finite in {dtype} (only a bias may be -inf). If training "
            "diverged, lower the learning rate. For a unit that is always on, use a bias of 30."
        )


@jax.jit
def _nan_if_invalid(params: RBM) -> RBM:
    biases = jnp.maximum(jnp.concatenate([params.visible_bias, params.hidden_bias]), 0)
    # Zero times anything but a finite number is NaN. One sum compiles faster than three tests.
    valid = (0 * jnp.concatenate([params.weights.ravel(), biases])).sum() == 0
    # Every result depends on a bias, so the weights need no copy.
    return RBM(
        params.weights,
        nan_unless(valid, params.visible_bias),
        nan_unless(valid, params.hidden_bias),
    )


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


def swap_layers(params: RBM) -> RBM:
    return RBM(params.weights.T, params.hidden_bias, params.visible_bias)


def transpose(params: RBM) -> RBM:
    """The same model with its layers swapped. It has the same log Z.

    Example:
        >>> import jax, jrbm
        >>> jrbm.transpose(jrbm.init(jax.random.key(0), 5, 3)).weights.shape
        (3, 5)
    """
    return swap_layers(check_params(params))


class Flips(NamedTuple):
    """Which units were relabelled `x → 1 - x`, as 0 or 1, and the log weight that this removed."""

    visible: jax.Array
    hidden: jax.Array
    offset: jax.Array


def flip(states: jax.Array, flipped: jax.Array) -> jax.Array:
    """`1 - states` at the flipped units. It is its own inverse."""
    return add_bias(states * lax.broadcast_to_rank(1 - 2 * flipped, states.ndim), flipped)


@jax.jit
def flip_saturated(params: RBM) -> tuple[RBM, Flips]:
    """Relabels the units whose input is positive in every state, so that they are mostly off.

    A bias of 1e9 would otherwise be part of every likely state's log weight, and round away the
    differences between them. The new model's log Z is the old one less `Flips.offset`.
    """
    weights, visible_bias, hidden_bias = params.weights, params.visible_bias, params.hidden_bias
    inhibition = jnp.minimum(weights, 0)
    visible = (visible_bias + inhibition.sum(1) > 0).astype(weights.dtype)
    hidden = (hidden_bias + inhibition.sum(0) > 0).astype(weights.dtype)
    visible_sign, hidden_sign = 1 - 2 * visible, 1 - 2 * hidden
    visible_input = visible_bias + dot(weights, hidden)
    flipped = RBM(
        weights * jnp.outer(visible_sign, hidden_sign),
        visible_sign * visible_input,
        hidden_sign * (hidden_bias + dot(visible, weights)),
    )
    gains = jnp.concatenate([visible_input, hidden_bias])
    offset = jnp.where(jnp.concatenate([visible, hidden]) == 1, gains, 0).sum()
    return flipped, Flips(visible, hidden, offset)


def with_finite_biases(params: RBM) -> RBM:
    """Replaces each bias of -inf by one that acts the same, but gives 0 when multiplied by 0."""
    floor = -(float(jnp.finfo(params.weights.dtype).max) ** 0.8)
    return RBM(
        params.weights,
        jnp.maximum(params.visible_bias, floor),
        jnp.maximum(params.hidden_bias, floor),
    )
