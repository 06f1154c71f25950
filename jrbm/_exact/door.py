"""The one preparation for every exact call: check, recentre, choose the layer to list, and undo."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jrbm._base import ArrayLike, checks, concrete, jit_light, meshes
from jrbm._exact import sparse, sums
from jrbm._exact.draws import draw_listed
from jrbm._exact.graphs import Graph, make_graph
from jrbm._exact.kernels import Sides
from jrbm._exact.ranking import likeliest
from jrbm._exact.sparse import MOST_WIDTH
from jrbm._exact.sums import Options
from jrbm._exact.tiles import MAX_UNITS
from jrbm._layers import Binary
from jrbm._model import (
    RBM,
    Frame,
    Moments,
    check_connections,
    check_params,
    connected,
    precision,
    prefers_visible,
    recentre,
    tempered,
    visible_input,
    with_finite_biases,
)

# The kernels list about 2 to this power states in the time that a sparse sum takes for one entry.
_LISTING_LEAD = 5


def check_enumerable(bits: float, max_units: int, subject: str, alternative: str) -> None:
    """Refuses a sum over `2**bits` states that is past the caller's limit, or the library's."""
    needed = math.ceil(round(bits, 9))
    if needed <= min(max_units, MAX_UNITS):
        return
    if needed > MAX_UNITS:
        remedy = f"No max_units allows more than 2^{MAX_UNITS}, so {alternative}"
    else:
        remedy = f"Pass max_units={needed} (each unit doubles the time), or {alternative}"
    raise ValueError(
        f"{subject} needs a sum over 2^{round(bits, 1):g} states, which is too large for "
        f"max_units={max_units}. {remedy}."
    )


def check_size(params: RBM, max_units: int, alternative: str, prefix: str = "A") -> None:
    layer, num_hidden = params.layer, len(params.hidden_bias)
    subject = f"{prefix} {layer.num_columns}×{num_hidden} model"
    bits = min(layer.num_bits, num_hidden)
    if bits > min(max_units, MAX_UNITS):
        weights = concrete(params.weights)
        if weights is not None and layer.num_bits < math.inf and np.mean(weights == 0) > 0.5:
            alternative += (
                ". Most of its weights are 0, so connections=params.weights != 0 may make the sum "
                "cheap (log_partition, moments, log_marginal, impute and fit take it)"
            )
    check_enumerable(bits, max_units, subject, alternative)


def choose_graph(
    params: RBM, connections: np.ndarray | None, max_units: int, alternative: str | None
) -> Graph | None:
    """The graph to sum along, or None if listing states is as good.

    A model that is too large for both is refused with the `alternative`, if there is one.
    """
    layer, dtype = params.layer, params.weights.dtype
    if connections is None or layer.num_bits == math.inf:
        if alternative is not None:
            note = (
                "" if connections is None else ". connections= shortens only discrete models' sums"
            )
            check_size(params, max_units, alternative + note)
        return None
    graph, bits = make_graph(layer, connections), min(layer.num_bits, len(params.hidden_bias))
    is_narrow = graph.width <= min(max_units, MOST_WIDTH)
    if bits <= min(max_units, MAX_UNITS):
        is_quicker = is_narrow and bits > graph.width + _LISTING_LEAD
        fits = is_quicker and sparse.memory_needed(graph, dtype, True) < checks.memory_size()
        return graph if fits else None
    if is_narrow or alternative is None:
        return graph if is_narrow else None
    if graph.width > MOST_WIDTH:
        limit = f"whose tables no memory holds (the limit is {MOST_WIDTH}). Use fewer connections"
    else:
        limit = f"more than max_units={max_units}. Pass max_units={graph.width}"
    raise ValueError(f"The connections have a width of {graph.width}, {limit}, or {alternative}.")


def count_terms(params: RBM, graph: Graph | None, max_units: int) -> float:
    """The work of log Z, in states times units. It is infinite past `max_units`."""
    if graph is not None:
        return graph.terms << _LISTING_LEAD
    bits = min(params.layer.num_bits, len(params.hidden_bias))
    return max(params.weights.shape) * 2**bits if bits <= min(max_units, MAX_UNITS) else math.inf


def _check_layer_size(params: RBM, listed: str, max_units: int, alternative: str) -> None:
    bits = params.layer.num_bits if listed == "visible" else len(params.hidden_bias)
    if bits == math.inf:
        raise ValueError(
            "The visible layer has continuous columns, so its states cannot be summed over. Pass "
            f"layer='hidden', or {alternative}."
        )
    check_enumerable(bits, max_units, f"The {listed} layer", alternative)


def _oriented(params: RBM, lists_visible: bool) -> Sides:
    # A layer's own parameters only change the units of its states, so no sum depends on them.
    visible, hidden = jax.tree.map(lambda _: None, params.layer), Binary(len(params.hidden_bias))
    if lists_visible:
        return Sides(params.weights.T, params.hidden_bias, params.visible_bias, hidden, visible)
    return Sides(params.weights, params.visible_bias, params.hidden_bias, visible, hidden)


@jit_light(static_argnums=3)
def _visible_features(
    seeds: jax.Array, params: RBM, listed: jax.Array, is_visible: bool
) -> jax.Array:
    if is_visible:
        return params.layer.features(listed)
    return params.layer.draw(seeds, visible_input(params, listed))


class Sum(NamedTuple):
    """The sums over a checked model. They list the named layer, or the one with fewer states."""

    params: RBM
    options: Options
    listed: str | None = None

    @property
    def lists_visible(self) -> bool:
        return prefers_visible(self.params) if self.listed is None else self.listed == "visible"

    def sides(self) -> Sides:
        return _oriented(with_finite_biases(self.params), self.lists_visible)

    def log_z(self) -> jax.Array:
        if self.options.graph is not None:
            return sparse.log_z(self.params, self.options)
        return sums.log_z(self.sides(), self.options)

    def log_z_and_moments(self) -> tuple[jax.Array, Moments]:
        if self.options.graph is not None:
            return sparse.log_z_and_moments(self.params, self.options)
        log_z, (both, summed, listed) = sums.log_z_and_gradient(self.sides(), self.options)
        if self.lists_visible:
            return log_z, Moments(listed, summed, both.T)
        return log_z, Moments(summed, listed, both)

    def log_z_and_mean(self, affine: Callable[[Moments], jax.Array]) -> tuple[jax.Array, jax.Array]:
        """log Z, and an affine function of the moments."""
        zeros = jax.tree.map(jnp.zeros_like, self.params)
        start, slopes = jax.value_and_grad(affine)(
            Moments(zeros.visible_bias, zeros.hidden_bias, zeros.weights)
        )
        fields = {"visible_bias": slopes.visible, "hidden_bias": slopes.hidden}
        direction = _oriented(
            zeros.replace(weights=slopes.visible_hidden, **fields), self.lists_visible
        )
        log_z, slope = sums.log_z_and_slope(self.sides(), direction, self.options)
        return log_z, start + slope

    def draw(self, seeds: jax.Array) -> jax.Array:
        """The features of independent visible states, from two seeds for each."""
        listed = sums.with_plan(draw_listed, self.sides(), self.options, seeds[0])
        return _visible_features(seeds[1], self.params, listed, self.lists_visible)

    def likeliest(self, count: int) -> tuple[jax.Array, ...]:
        """log p less `base(0)`, the features and the hidden units of the likeliest joint states."""
        params = with_finite_biases(self.params)
        scores, *states = likeliest(lax.stop_gradient(self.sides()), self.options, count)
        v, h = states[::-1] if self.lists_visible else states
        own = tempered.slope(params, v, h, visible_input(params, h))
        return scores + (own - lax.stop_gradient(own)) - self.log_z(), v, h


def prepare(
    params: RBM,
    max_units: int,
    alternative: str | None,
    mesh: Mesh | None = None,
    listed: str | None = None,
    connections: ArrayLike | None = None,
    may_blur: bool = False,
    **options: Any,
) -> tuple[Sum, Frame]:
    """The sums over a recentred model, and the frame that leads back to the caller's.

    A model that is too large is refused with the `alternative`. With none, any size will do.
    So is one whose probabilities its dtype cannot resolve, unless it `may_blur`.
    """
    meshes.check_mesh(mesh)
    max_units = checks.check_count(max_units, "max_units", minimum=0, maximum=math.inf)
    connections = check_connections(params, connections)
    params, graph = check_params(connected(meshes.replicated(params), connections)), None
    if alternative is not None and listed is not None:
        _check_layer_size(params, listed, max_units, alternative)
    else:
        graph = choose_graph(params, connections, max_units, alternative)
    frame = meshes.agreed(mesh, (params, connections), recentre(params))
    frame = frame if may_blur else precision.resolved(frame)
    return Sum(frame.params, Options(mesh=mesh, graph=graph, **options), listed), frame
