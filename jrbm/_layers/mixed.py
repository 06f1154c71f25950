"""Columns of several kinds, side by side.

Inside, columns are grouped by kind, so that a program's size does not grow with their interleaving.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import AnyArray, random, register_leaves
from jrbm._layers.binary import Binary
from jrbm._layers.categorical import Categorical
from jrbm._layers.gaussian import Gaussian
from jrbm._layers.layer import Group, Layer, Recentring, pick
from jrbm._layers.states import check_layer

# Categorical columns of unlike widths share a group while padding at most doubles their features.
# A small group may waste this many more, since a group of its own would cost more to compile.
_SPARE_FEATURES = 64

# A part with no leaves, or the number of columns of a Gaussian one.
_Part = Binary | Categorical | int


@functools.lru_cache(maxsize=64)
def _columns(parts: tuple[_Part, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's number of states, number of features, and whether it is categorical."""
    layers = [Gaussian(part) if isinstance(part, int) else part for part in parts]
    tables = [(x.sizes, x.widths, [isinstance(x, Categorical)] * x.num_columns) for x in layers]
    sizes, widths, is_categorical = map(np.concatenate, zip(*tables, strict=True))
    return sizes, widths, is_categorical


@functools.lru_cache(maxsize=64)
def _grouped(parts: tuple[_Part, ...], padded: bool) -> list[Group]:
    sizes, widths, is_categorical = _columns(parts)
    kinds: list[tuple[Layer, np.ndarray]] = []
    for width in np.unique(widths[is_categorical])[::-1]:
        chosen = is_categorical & (widths == width)
        if kinds and padded:
            widest, both = kinds[-1][0], kinds[-1][1] | chosen
            if widest.num_features * both.sum() <= 2 * widths[both].sum() + _SPARE_FEATURES:
                kinds[-1] = widest, both
                continue
        kinds.append((Categorical(1, width), chosen))
    kinds += [(Binary(1), ~is_categorical & (sizes == 2)), (Gaussian(1), np.isinf(sizes))]

    groups, starts = [], np.cumsum(widths) - widths
    for kind, chosen in kinds:
        if len(columns := np.flatnonzero(chosen)):
            steps = np.arange(kind.num_features)
            own = steps < widths[columns, None]
            features = np.where(own, starts[columns, None] + steps, widths.sum())
            groups.append(Group(kind.resized(len(columns)), columns, features))
    return groups


@register_leaves("gaussian")
@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Mixed(Layer):
    """Layers side by side: their columns, and their rows of the weights, follow in the given order.

    Its leaves are one `loc` and one `log_scale`, with an entry for each Gaussian column in order.

    Example:
        >>> import jrbm
        >>> layer = jrbm.Mixed(jrbm.Gaussian(2), jrbm.Categorical(1, 3), jrbm.Binary(1))
        >>> layer.num_columns, layer.num_features, layer.layers[1]
        (4, 6, Categorical(1, 3))
    """

    parts: tuple[_Part, ...]
    gaussian: Gaussian | None

    def __init__(self, *layers: Layer) -> None:
        if not layers:
            raise ValueError("Mixed needs at least one layer, as in Mixed(Binary(2), Gaussian(3)).")
        checked = [check_layer(layer, "Each argument of Mixed") for layer in layers]
        flat = [part for layer in checked for part in layer.layers]
        real, gaussian = [part for part in flat if isinstance(part, Gaussian)], None
        if real:
            xp: Any = np if all(type(x) is np.ndarray for x in jax.tree.leaves(real)) else jnp
            leaves = {n: xp.hstack([getattr(x, n) for x in real]) for n in ("loc", "log_scale")}
            gaussian = Gaussian(len(leaves["loc"]), **leaves)
        parts = tuple(x.num_columns if isinstance(x, Gaussian) else x for x in flat)
        vars(self).update(parts=parts, gaussian=gaussian)

    def __repr__(self) -> str:
        names = [f"Gaussian({x})" if isinstance(x, int) else repr(x) for x in self.parts]
        return f"Mixed({', '.join(names if len(names) < 7 else [*names[:5], '...'])})"

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers that stand side by side, each with its own part of the leaves."""
        ends = itertools.accumulate(part if isinstance(part, int) else 0 for part in self.parts)

        def cut(count: int, end: int) -> Gaussian:
            leaves = [leaf[..., end - count : end] for leaf in jax.tree.leaves(self.gaussian)]
            return Gaussian(count, loc=leaves[0], log_scale=leaves[1])

        pairs = zip(self.parts, ends, strict=True)
        return tuple(cut(part, end) if isinstance(part, int) else part for part, end in pairs)

    @property
    def num_columns(self) -> int:  # type: ignore[override]
        return len(self.sizes)

    @property
    def sizes(self) -> np.ndarray:
        return _columns(self.parts)[0]

    @property
    def widths(self) -> np.ndarray:
        return _columns(self.parts)[1]

    @property
    def is_binary(self) -> bool:
        return all(isinstance(part, Binary) for part in self.parts)

    def groups(self, padded: bool = True) -> list[Group]:
        *groups, last = _grouped(self.parts, padded)
        return [*groups, last if self.gaussian is None else last._replace(layer=self.gaussian)]

    def _each(self, method: str, *arrays: jax.Array, fill: float = -np.inf) -> list[Any]:
        """Calls a method of each group on its own features. The default pads inputs."""
        return [
            getattr(group.layer, method)(*(group.take(array, fill=fill) for array in arrays))
            for group in self.groups()
        ]

    def is_valid(self, v: AnyArray) -> Any:
        pieces = [group.layer.is_valid(pick(v, group.columns)) for group in self.groups()]
        # A group's narrow columns have fewer codes than its widest.
        limits = np.float32(self.sizes).reshape((1,) * (v.ndim - 1) + (-1,))
        return self.join(pieces, by_column=True) & (v < limits)

    def features(self, v: jax.Array) -> jax.Array:
        return self.join([group.layer.features(pick(v, group.columns)) for group in self.groups()])

    def states(self, features: jax.Array) -> jax.Array:
        return self.join(self._each("states", features, fill=0), by_column=True)

    def in_data_units(self, means: jax.Array) -> jax.Array:
        return self.join(self._each("in_data_units", means, fill=0))

    def base(self, features: jax.Array) -> jax.Array:
        return self.join(self._each("base", features, fill=0), by_column=True)

    def normaliser(self, inputs: jax.Array) -> jax.Array:
        return self.join(self._each("normaliser", inputs), by_column=True)

    def normaliser_change(self, before: jax.Array, after: jax.Array) -> jax.Array:
        return self.join(self._each("normaliser_change", before, after), by_column=True)

    def mean(self, inputs: jax.Array) -> jax.Array:
        return self.join(self._each("mean", inputs))

    def mode(self, inputs: jax.Array) -> jax.Array:
        return self.join(self._each("mode", inputs))

    def peak(self, inputs: jax.Array) -> jax.Array:
        return self.join(self._each("peak", inputs), by_column=True)

    def mean_base(self, shift: Any, stretch: Any, means: jax.Array, products: Any) -> jax.Array:
        return self.join(self._each("mean_base", shift, stretch, means, products, fill=0), True)

    def variance(self, means: jax.Array, of_means: jax.Array) -> jax.Array:
        return self.join(self._each("variance", means, of_means, fill=0))

    def draw(self, seeds: jax.Array, inputs: jax.Array) -> jax.Array:
        pieces = [
            group.layer.draw(random.fold(seeds, number), group.take(inputs, fill=-np.inf))
            for number, group in enumerate(self.groups())
        ]
        return self.join(pieces)

    def entropy(self, inputs: jax.Array) -> jax.Array:
        return self.join(self._each("entropy", inputs), by_column=True)

    def inputs_for(self, means: jax.Array, margin: float) -> jax.Array:
        groups = self.groups()
        return self.join([x.layer.inputs_for(x.take(means, fill=1), margin) for x in groups])

    def attainable(self, inputs: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
        return self.join(self._each("attainable", inputs, lowest, highest))

    def recentre(self, bias: jax.Array, push: jax.Array, lowest: jax.Array) -> Recentring:
        found = [
            x.layer.recentre(x.take(bias, fill=-np.inf), x.take(push), x.take(lowest, fill=-np.inf))
            for x in self.groups()
        ]
        *vectors, offsets = map(list, zip(*found, strict=True))
        shift, sign, new_bias = map(self.join, vectors)
        return Recentring(shift, sign, new_bias, jnp.stack(offsets).sum())

    def mean_bounds(self, lowest: jax.Array, highest: jax.Array) -> tuple[Any, Any]:
        low, high = map(list, zip(*self._each("mean_bounds", lowest, highest), strict=True))
        return self.join(low), self.join(high)

    def blank_bias(self) -> np.ndarray:
        return self.join([group.layer.blank_bias() for group in self.groups()])

    def _with(self, method: str, *arguments: Any) -> "Mixed":
        """This layer, with the leaves that a method of its Gaussian columns gives."""
        if self.gaussian is None:
            return self
        leaves = jax.tree.leaves(getattr(self.gaussian, method)(*arguments))
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    def standardised(self, mean: jax.Array, deviation: jax.Array) -> "Mixed":
        real = np.flatnonzero(np.isinf(self.sizes))
        return self._with("standardised", mean[real], deviation[real])

    def held_up(self, before: "Mixed", origin: "Mixed") -> "Mixed":
        return self._with("held_up", before.gaussian, origin.gaussian)

    def relative_to(self, origin: "Mixed") -> "Mixed":
        return self._with("relative_to", origin.gaussian)

    def absolute_from(self, origin: "Mixed") -> "Mixed":
        return self._with("absolute_from", origin.gaussian)
