"""The one preparation for every exact call: check, recentre, and choose how to sum."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact import sparse
from jrbm.exact.enumeration import sums
from jrbm.exact.enumeration.draws import draw_listed
from jrbm.exact.enumeration.kernels.plan import Sides
from jrbm.exact.enumeration.ranking import likeliest
from jrbm.exact.enumeration.sums import Options
from jrbm.exact.enumeration.tiles import MAX_UNITS
from jrbm.exact.graphs import Graph, make_graph
from jrbm.exact.sparse import MOST_WIDTH
from jrbm.model import precision
from jrbm.model.centring import CentredModel, recentre, with_finite_biases
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.rbm import RBM, fewest_bits, prefers_visible, swap_layers
from jrbm.runtime import checks, machine, meshes, xp
from jrbm.runtime.arrays import Array, concrete

# The kernels list about 2 to this power states in the time that a sparse sum takes for one entry.
_LISTING_LEAD = 5
# What a state costs in the Gaussian kernel, however many units are summed out.
_TERMS_IN_A_PRODUCT = 2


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


def _is_discrete(params: RBM) -> bool:
    return params.layer.layout.is_discrete and params.hidden_layer.layout.is_discrete


def check_size(params: RBM, max_units: int, alternative: str, prefix: str = "A") -> None:
    subject = f"{prefix} {params.layer.num_columns}×{params.hidden_layer.num_columns} model"
    if (bits := fewest_bits(params)) > min(max_units, MAX_UNITS):
        weights = concrete(params.weights)
        if not params.hidden_layer.layout.is_discrete:
            alternative += ". For a sparse Ising model, use from_ising(..., sparse=True)"
        elif weights is not None and _is_discrete(params) and np.mean(weights == 0) > 0.5:
            alternative += (
                ". Most of its weights are 0, so connections=params.weights != 0 may make the sum "
                "cheap"
            )
    check_enumerable(bits, max_units, subject, alternative)


def check_listable(params: RBM, listed: str, max_units: int, alternative: str) -> None:
    layer = params.layer if listed == "visible" else params.hidden_layer
    if not layer.layout.is_discrete:
        raise ValueError(
            f"The {listed} layer has continuous columns, so its states cannot be summed over. Pass "
            f"layer='{'hidden' if listed == 'visible' else 'visible'}', or {alternative}."
        )
    check_enumerable(layer.layout.num_bits, max_units, f"The {listed} layer", alternative)


def choose_graph(params: RBM, max_units: int, alternative: str | None) -> Graph | None:
    """The graph to sum along, or None if listing states is as good.

    A model that is too large for both is refused with the `alternative`, if there is one.
    """
    connections = params.connections
    if connections is None or not _is_discrete(params):
        if alternative is not None:
            note = ". connections= shortens only discrete models' sums" * (connections is not None)
            check_size(params, max_units, alternative + note)
        return None
    graph = make_graph(params.layer.layout, params.hidden_layer.layout, connections)
    bits = fewest_bits(params)
    is_narrow = graph.width <= min(max_units, MOST_WIDTH)
    if bits <= min(max_units, MAX_UNITS):
        is_quicker = is_narrow and bits > graph.width + _LISTING_LEAD
        fits = (
            is_quicker
            and sparse.memory_needed(graph, params.weights.dtype, True) < machine.memory_size()
        )
        return graph if fits else None
    if is_narrow or alternative is None:
        return graph if is_narrow else None
    if graph.width > MOST_WIDTH:
        limit = f"whose tables no memory holds (the limit is {MOST_WIDTH}). Use fewer connections"
    else:
        limit = f"more than max_units={max_units}. Pass max_units={graph.width}"
    raise ValueError(f"The connections have a width of {graph.width}, {limit}, or {alternative}.")


def check_summable(params: RBM, max_units: int, alternative: str) -> None:
    """Raises if no exact method can sum the model. The message ends with the `alternative`."""
    choose_graph(params, max_units, alternative)


def count_terms(params: RBM, max_units: int) -> float:
    """The work of log Z, in states times units. It is infinite past `max_units`."""
    if (graph := choose_graph(params, max_units, None)) is not None:
        return graph.terms << _LISTING_LEAD
    if (bits := fewest_bits(params)) > min(max_units, MAX_UNITS):
        return math.inf
    layouts = params.layer.layout, params.hidden_layer.layout
    is_product = any(x.is_linear for x in layouts) and any(x.is_binary for x in layouts)
    return (_TERMS_IN_A_PRODUCT if is_product else max(params.weights.shape)) * 2**bits


def _as_sides(params: RBM) -> Sides:
    return Sides(
        params.weights, params.visible_bias, params.hidden_bias, params.layer, params.hidden_layer
    )


class Sum(NamedTuple):
    """The sums over a checked model whose layers have no units."""

    params: RBM
    options: Options

    @property
    def lists_visible(self) -> bool:
        listed = self.options.listed
        return prefers_visible(self.params) if listed is None else listed == "visible"

    def _turned(self, params: RBM) -> RBM:
        return swap_layers(params) if self.lists_visible else params

    def sides(self) -> Sides:
        return _as_sides(self._turned(with_finite_biases(self.params)))

    def log_z(self) -> Array:
        if self.options.graph is not None:
            return sparse.log_z(self.params, self.options)
        return sums.log_z(self.sides(), self.options)

    def log_z_and_gradient(self) -> tuple[Array, RBM]:
        """The gradient holds the means of the features, and of their products."""
        if self.options.graph is not None:
            return sparse.log_z_and_gradient(self.params, self.options)
        log_z, leaves = sums.log_z_and_gradient(self.sides(), self.options)
        return log_z, self._turned(
            jax.tree.unflatten(jax.tree.structure(self._turned(self.params)), leaves)
        )

    def log_z_and_mean(self, affine: Partial) -> tuple[Array, Array]:
        """log Z, and an affine function of its gradient."""
        model = self.sides()
        if xp.is_host(model) or self.options.graph is not None or model.summed.layout.is_linear:
            log_z, gradient = self.log_z_and_gradient()
            return log_z, affine(gradient)
        start, slopes = jax.value_and_grad(affine)(jax.tree.map(xp.zeros_like, self.params))
        log_z, slope = sums.log_z_and_slope(model, _as_sides(self._turned(slopes)), self.options)
        return log_z, start + slope

    def draw(self, seeds: Array) -> tuple[Array, bool]:
        """Independent states of one layer, and whether that is the visible one."""
        if self.options.graph is not None:
            return sparse.draw(self.params, self.options, seeds), True
        return sums.with_plan(draw_listed, self.sides(), self.options, seeds), self.lists_visible

    def likeliest(self, count: int) -> tuple[Array, Array, Array]:
        """The scores of `ranking.likeliest`, and the visible features and the hidden ones."""
        if self.options.graph is not None:
            return sparse.likeliest(xp.stop_gradient(self.params), self.options)
        scores, *both = likeliest(xp.stop_gradient(self.sides()), self.options, count)
        v, h = both[::-1] if self.lists_visible else both
        return scores, v, h


def prepare(
    params: RBM,
    alternative: str | None,
    max_units: int,
    mesh: Mesh | None,
    progress: bool | None,
    *,
    method: str = "auto",
    listed: str | None = None,
    follows_graph: bool = True,
    results: tuple[str, ...] = (),
    may_round: bool = False,
) -> tuple[CentredModel, Options]:
    """The recentred model with the way back to the caller's, and how to sum over it.

    Args:
        params: As the caller passed them, and so for the other options.
        alternative: The remedy for a model that is too large. With none, any size will do.
        listed: The layer whose states must be listed.
        follows_graph: Whether the question can be answered along the connections.
        results: The layers whose states or means the caller will get.
        may_round: Whether to go on if the dtype cannot resolve the probabilities.
    """
    meshes.check_mesh(mesh)
    max_units = checks.check_count(max_units, "max_units", minimum=0, maximum=math.inf)
    params = with_resolved_units(check_params(meshes.replicated(params)), *results)
    graph = None
    if listed is None:
        graph = choose_graph(
            params if follows_graph else params.replace(connections=None), max_units, alternative
        )
    elif alternative is not None:
        check_listable(params, listed, max_units, alternative)
    frame = meshes.from_first_host(mesh, (params, params.connections), recentre(params))
    frame = frame if may_round else precision.resolved(frame)
    return frame, Options(method, progress, mesh, listed, graph, max_units)
