"""The container of a model's parameters."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import as_array, concrete, register_leaves
from jrbm._layers import Binary, Layer

FIELDS = ("weights", "visible_bias", "hidden_bias")


@register_leaves(*FIELDS, "visible")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RBM:
    """A restricted Boltzmann machine, with energy `-base(v) - φ(v)·(b + W·h) - c·h`.

    It is a pytree, so it passes through `jit`, `grad`, `vmap` and optax. A field given as a list
    becomes an array. Shapes and values are checked by the functions that take the model.

    Attributes:
        weights: `W`, with a row for each visible feature and a column for each hidden unit.
        visible_bias: `b`, one for each feature. A bias of -inf is a feature that is never on.
        hidden_bias: `c`, shaped `(H,)`. Hidden units are 0 or 1.
        visible: The visible layer. `None` is binary: `φ(v) = v`, and `base(v) = 0`.

    Example:
        >>> import jrbm
        >>> jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        RBM(2 visible × 2 hidden, float32, weights from -2 to 3)
    """

    weights: jax.Array
    visible_bias: jax.Array
    hidden_bias: jax.Array
    visible: Layer | None = None

    def __post_init__(self) -> None:
        for name in FIELDS:
            if isinstance(value := getattr(self, name), list):
                vars(self)[name] = jnp.asarray(as_array(value, name), float)
        if self.visible is None:
            del vars(self)["visible"]

    @property
    def layer(self) -> Layer:
        """`visible`, or the `Binary` layer that `None` stands for."""
        return Binary(self.visible_bias.shape[-1]) if self.visible is None else self.visible

    def replace(self, **fields: Any) -> "RBM":
        """A copy with those fields changed, and all others kept.

        Example:
            >>> import jrbm
            >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
            >>> model.replace(weights=2 * model.weights)
            RBM(2 visible × 2 hidden, float32, weights from -4 to 6)
        """
        return dataclasses.replace(self, **fields)

    def __repr__(self) -> str:
        weights, visible_bias, hidden_bias = fields = [getattr(self, name) for name in FIELDS]
        if not all(isinstance(field, jax.Array | np.ndarray) for field in fields):
            listed = fields if self.visible is None else [*fields, self.visible]
            return f"RBM({', '.join(map(repr, listed))})"
        if weights.ndim != 2 or weights.shape != visible_bias.shape + hidden_bias.shape:
            return f"RBM(shapes {weights.shape}, {visible_bias.shape}, {hidden_bias.shape})"
        visible = weights.shape[0] if self.visible is None else self.visible
        summary = f"{visible} visible × {weights.shape[1]} hidden, {weights.dtype}"
        if (values := concrete(weights)) is not None and values.size:
            summary += f", weights from {float(values.min()):.3g} to {float(values.max()):.3g}"
        return f"RBM({summary})"
