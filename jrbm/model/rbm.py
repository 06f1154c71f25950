"""The container of a model's parameters, and the symmetry between its layers."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete
from jrbm.runtime.compiling import to_device
from jrbm.runtime.trees import register_leaves

if TYPE_CHECKING:
    from jrbm.tables.schema import Schema

PARAMETER_FIELDS = ("weights", "visible_bias", "hidden_bias")
LAYER_FIELDS = ("visible", "hidden")
_MOST_LIGHT_WEIGHTS = 2**10


def _frozen_mask(connections: ArrayLike) -> np.ndarray:
    """A read-only boolean copy of `connections`, since compiled programs depend on its values."""
    mask = concrete(as_array(connections, "connections"))
    if mask is None:
        raise ValueError(
            "connections is traced, but must be concrete. Make it outside jit, and close over it."
        )
    if mask.dtype == bool and mask.flags.owndata and not mask.flags.writeable:
        return mask
    if not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"connections has dtype {mask.dtype}, but must hold True or False for each weight. "
            "For example, pass params.weights != 0."
        )
    mask = mask.astype(bool)
    mask.setflags(write=False)
    return mask


@register_leaves(*PARAMETER_FIELDS, *LAYER_FIELDS)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RBM:
    """A restricted Boltzmann machine, with `-E = base(v) + base(h) + φ(v)·(b + W·ψ(h)) + c·ψ(h)`.

    It is a pytree, so it passes through `jit`, `grad`, `vmap` and optax. A field given as a list
    becomes an array. Shapes and values are checked by the functions that take the model.

    Attributes:
        weights: `W`, with a row for each visible feature and a column for each hidden one.
        visible_bias: `b`, one for each feature. A bias of -inf is a feature that is never on.
        hidden_bias: `c`, one for each hidden feature.
        visible: The visible layer. `None` is binary: `φ(v) = v`, and `base(v) = 0`.
        hidden: The hidden layer, likewise. At least one of the two is all discrete.
        connections: A concrete boolean array shaped as the weights, or None if every pair of units
            is connected. Weights outside it count as 0 in every function. It is not a leaf.
        schema: The `Schema` of the table that the model describes, or None. It is not a leaf.

    Example:
        >>> import jrbm
        >>> jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        RBM(2 visible × 2 hidden, float32, weights from -2 to 3)
    """

    weights: Array
    visible_bias: Array
    hidden_bias: Array
    visible: Layer | None = None
    hidden: Layer | None = None
    _: dataclasses.KW_ONLY
    connections: np.ndarray | None = None
    schema: "Schema | None" = None

    def __post_init__(self) -> None:
        for name in PARAMETER_FIELDS:
            if isinstance(value := getattr(self, name), list):
                vars(self)[name] = to_device(as_array(value, name).astype(float))
        if self.connections is not None:
            vars(self)["connections"] = _frozen_mask(self.connections)
        for name in (*LAYER_FIELDS, "connections", "schema"):
            if getattr(self, name) is None:
                del vars(self)[name]

    @property
    def layer(self) -> Layer:
        """`visible`, or the `Binary` layer that `None` stands for."""
        return Binary(self.visible_bias.shape[-1]) if self.visible is None else self.visible

    @property
    def hidden_layer(self) -> Layer:
        """The same for `hidden`."""
        return Binary(self.hidden_bias.shape[-1]) if self.hidden is None else self.hidden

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
        weights, visible_bias, hidden_bias = fields = [
            getattr(self, name) for name in PARAMETER_FIELDS
        ]
        if not all(isinstance(field, jax.Array | np.ndarray) for field in fields):
            layers = [
                f"{name}={getattr(self, name)!r}" for name in LAYER_FIELDS if name in vars(self)
            ]
            return f"RBM({', '.join([*map(repr, fields), *layers])})"
        if weights.ndim != 2 or weights.shape != visible_bias.shape + hidden_bias.shape:
            return f"RBM(shapes {weights.shape}, {visible_bias.shape}, {hidden_bias.shape})"
        visible, hidden = self.visible or len(visible_bias), self.hidden or len(hidden_bias)
        summary = f"{visible} visible × {hidden} hidden, {weights.dtype}"
        if (values := concrete(weights)) is not None and values.size:
            summary += f", weights from {float(values.min()):.3g} to {float(values.max()):.3g}"
        return f"RBM({summary})"


def swap_layers(params: RBM) -> RBM:
    weights = params.weights.T
    connections = None if params.connections is None else params.connections.T
    return RBM(
        weights,
        params.hidden_bias,
        params.visible_bias,
        params.hidden,
        params.visible,
        connections=connections,
    )


def prefers_visible(params: RBM) -> bool:
    """Whether the visible layer has fewer states than the hidden one."""
    return params.layer.layout.num_bits < params.hidden_layer.layout.num_bits


def fewest_bits(params: RBM) -> float:
    """log2 of the states of the layer that has fewer."""
    return min(params.layer.layout.num_bits, params.hidden_layer.layout.num_bits)


def is_heavy(params: RBM) -> bool:
    """Whether faster chains and rows repay a slower compilation."""
    return params.weights.size > _MOST_LIGHT_WEIGHTS


def map_layers(change: Callable[[Layer], Layer], params: RBM) -> RBM:
    return params.replace(
        **{n: change(getattr(params, n)) for n in LAYER_FIELDS if n in vars(params)}
    )
