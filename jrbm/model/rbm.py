"""The model: its parameters, its two layers, and what it holds besides."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary
from jrbm.model.schemas import TableSchema
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete
from jrbm.runtime.checks import first_index
from jrbm.runtime.compiling import to_device
from jrbm.runtime.trees import register_leaves

BIAS_FIELDS = ("visible_bias", "hidden_bias")
PARAMETER_FIELDS = ("weights", *BIAS_FIELDS)
LAYER_FIELDS = ("visible", "hidden")
_OPTIONAL_FIELDS = (*LAYER_FIELDS, "connections", "schema")
# With more weights than this, faster chains and rows repay a slower compilation.
_MAX_LIGHT_WEIGHTS = 2**10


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
            is connected. Weights outside it count as 0 in every function. It is not a leaf, and
            the model keeps a read-only copy.
        schema: The `Schema` of the table that the model describes, or None. It is not a leaf. A
            model that has one takes encoded rows. It refuses a data frame, and an array of the
            table's own numbers.

    Examples:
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
    schema: TableSchema | None = None

    def __post_init__(self) -> None:
        for name in PARAMETER_FIELDS:
            value = getattr(self, name)
            if isinstance(value, list):
                object.__setattr__(self, name, to_device(as_array(value, name).astype(float)))
        if self.connections is not None:
            object.__setattr__(self, "connections", _frozen_mask(self.connections))
        # The class's default stands in for these, so `vars` of a binary model is its three arrays.
        for name in _OPTIONAL_FIELDS:
            if getattr(self, name) is None:
                object.__delattr__(self, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle or a copy, in which NumPy would have made the mask writeable."""
        self.__dict__.update(state)
        if self.connections is not None:
            object.__setattr__(self, "connections", _frozen_mask(self.connections))

    @property
    def layer(self) -> Layer:
        """`visible`, or the `Binary` layer that `None` stands for."""
        return _binary(self.visible_bias.shape[-1]) if self.visible is None else self.visible

    @property
    def hidden_layer(self) -> Layer:
        """`hidden`, or the `Binary` layer that `None` stands for."""
        return _binary(self.hidden_bias.shape[-1]) if self.hidden is None else self.hidden

    def replace(self, **fields: Any) -> "RBM":
        """A copy with those fields changed, and all others kept.

        Examples:
            >>> import jrbm
            >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
            >>> model.replace(weights=2 * model.weights)
            RBM(2 visible × 2 hidden, float32, weights from -4 to 6)
        """
        return type(self)(**(vars(self) | fields))

    def __repr__(self) -> str:
        parameters = [getattr(self, name) for name in PARAMETER_FIELDS]
        if all(isinstance(parameter, jax.Array | np.ndarray) for parameter in parameters):
            phrases = _summarise(self)
        else:
            # JAX puts all sorts of placeholders in a tree's leaves.
            phrases = [repr(parameter) for parameter in parameters]
            for name in LAYER_FIELDS:
                if getattr(self, name) is not None:
                    phrases.append(f"{name}={getattr(self, name)!r}")
        if self.connections is not None:
            phrases.append(f"{self.connections.sum():,} of {self.connections.size:,} connections")
        if self.schema is not None:
            phrases.append("with a schema")
        return f"RBM({', '.join(phrases)})"


def _summarise(params: RBM) -> list[str]:
    """Returns phrases for the sizes, the dtype and the range of the weights that count."""
    shape = params.weights.shape
    if len(shape) != 2 or shape != params.visible_bias.shape + params.hidden_bias.shape:
        return [f"shapes {shape}, {params.visible_bias.shape}, {params.hidden_bias.shape}"]
    visible = shape[0] if params.visible is None else params.visible
    hidden = shape[1] if params.hidden is None else params.hidden
    phrases = [f"{visible} visible × {hidden} hidden", str(params.weights.dtype)]
    weights = concrete(params.weights)
    if weights is None:
        return phrases
    if params.connections is not None and params.connections.shape == shape:
        weights = weights[params.connections]
    if weights.size:
        phrases.append(f"weights from {float(weights.min()):.3g} to {float(weights.max()):.3g}")
    return phrases


@functools.lru_cache(maxsize=256)
def _binary(num_units: int) -> Binary:
    return Binary(num_units)


def _frozen_mask(connections: ArrayLike) -> np.ndarray:
    """Returns `connections` as booleans that nobody can change, since programs depend on them.

    The array is a view of `bytes`. One that owned its memory could be made writeable again.
    """
    mask = concrete(as_array(connections, "connections"))
    if mask is None:
        raise ValueError(
            "connections is traced, but must be concrete. Make it outside jit, and close over it."
        )
    memory: object = mask.base
    if mask.dtype == bool and isinstance(memory, bytes) and not mask.flags.writeable:
        return mask
    remedy = "must hold True or False for each weight. For example, pass params.weights != 0."
    if mask.ndim != 2:
        raise ValueError(f"connections has shape {mask.shape}, but {remedy}")
    if mask.dtype != bool:
        is_bad = (mask != 0) & (mask != 1)
        if is_bad.any():
            raise ValueError(
                f"connections{first_index(is_bad)} is {mask[is_bad][0]}, but connections {remedy}"
            )
    return np.ndarray(mask.shape, bool, buffer=mask.astype(bool, copy=False).tobytes())


def swap_layers(params: RBM) -> RBM:
    """Returns the model with `v` and `h` exchanged. It has no schema, which would describe `v`."""
    return RBM(
        weights=params.weights.T,
        visible_bias=params.hidden_bias,
        hidden_bias=params.visible_bias,
        visible=params.hidden,
        hidden=params.visible,
        connections=None if params.connections is None else params.connections.T,
    )


def prefers_visible(params: RBM) -> bool:
    """Whether the visible layer has fewer states than the hidden one."""
    return params.layer.layout.num_bits < params.hidden_layer.layout.num_bits


def fewest_bits(params: RBM) -> float:
    """Returns log2 of the number of states of the layer that has fewer."""
    return min(params.layer.layout.num_bits, params.hidden_layer.layout.num_bits)


def is_heavy(params: RBM) -> bool:
    """Whether the model's chains and rows run long enough to repay a slower compilation."""
    return params.weights.size > _MAX_LIGHT_WEIGHTS
