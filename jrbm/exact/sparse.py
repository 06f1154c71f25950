"""The solver that sums a sparse RBM along its connections, by variable elimination.

Elimination knows binary variables and factors. So each column of either layer becomes as many bits
as its codes need, with a factor that holds its biases. Each pair of connected columns gets a factor
that holds their weights. Every entry of a factor is thus one of the model's parameters, or 0, or
-inf for a code that its column lacks.

A *code* is a column's value: 0 or 1, or the number of a category. A column of three categories has
two bits, and so a fourth code, which is forbidden. All factors' entries lie in one flat vector of
logs. The probability of an entry is the mean of its parameter's feature, which gives the gradient.
"""

import dataclasses
import functools
import math

import jax
import numpy as np

from jrbm.exact import costs
from jrbm.exact.elimination import plan as plans
from jrbm.exact.elimination import sums
from jrbm.exact.elimination.ordering import MAX_WIDTH
from jrbm.exact.elimination.plan import Plan
from jrbm.exact.interface import BestStates, Draws, inner_product
from jrbm.exact.options import Options
from jrbm.layers.layout import Layout
from jrbm.model.rbm import RBM, fewest_bits
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

# A kernel sums so many states × features in the time that elimination takes for one entry.
_TERMS_PER_ENTRY = 32
# These stand for no feature and for no parameter. As indices, they pick from the end of an array.
_NOTHING = -2
_FORBIDDEN = -1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class EliminationPlan:
    """A sparse RBM's structure as a factor graph. It is static, and equal only to itself.

    Columns are numbered through both layers, the visible one first. Factor `i` holds the biases of
    column `i`, and the factors of the pairs of columns follow.

    Attributes:
        graph: The plan of the sum over the bits.
        visible: The visible layer's layout.
        hidden: The hidden layer's layout.
        connections: As in the model.
        links: The pairs of connected columns, shaped `(pairs, 2)`.
    """

    graph: Plan
    visible: Layout
    hidden: Layout
    connections: np.ndarray
    links: np.ndarray

    @property
    def width(self) -> int:
        return self.graph.width

    @property
    def terms(self) -> int:
        return self.graph.terms

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """For each entry of the factors, its place among the flattened parameters of the model."""
        num_visible, num_hidden = self.connections.shape
        features = _features_of_codes(self.visible) + _features_of_codes(self.hidden)
        pieces = []
        for column, of_codes in enumerate(features):
            start = self.connections.size
            if column >= len(self.visible.sizes):
                start += num_visible
            pieces.append(np.where(of_codes >= 0, start + of_codes, of_codes))
        for first, second in self.links:
            rows = features[first][:, None]
            columns = features[second][None]
            has_weight = (rows >= 0) & (columns >= 0)
            has_weight &= self.connections[rows.clip(0), columns.clip(0)]
            pieces.append(np.where(has_weight, rows * num_hidden + columns, _NOTHING).ravel())
        return np.concatenate(pieces).astype(np.int32)

    @functools.cached_property
    def visible_entries(self) -> np.ndarray:
        """For each visible feature, the entry of the factors that holds its bias."""
        features = self.sources - self.connections.size
        return np.flatnonzero((features >= 0) & (features < self.visible.num_features))


def _bits_per_column(layout: Layout) -> np.ndarray:
    return np.ceil(np.log2(layout.sizes)).clip(1).astype(int)


def _features_of_codes(layout: Layout) -> list[np.ndarray]:
    """Returns, for each column, the feature that each setting of its bits turns on."""
    features = []
    for choices, size, bits in zip(
        layout.choices, layout.sizes.astype(int), _bits_per_column(layout), strict=True
    ):
        of_codes = np.full(2**bits, _FORBIDDEN)
        of_codes[:size] = np.where(choices[:size] < layout.num_features, choices[:size], _NOTHING)
        features.append(of_codes)
    return features


def _plan_for(params: RBM, max_units: int) -> EliminationPlan:
    """Equal connections give the same object, so they are ordered once, and compiled once."""
    assert params.connections is not None
    packed = np.packbits(params.connections).tobytes()
    max_width = min(max_units, MAX_WIDTH)
    return _make_plan(params.layer.layout, params.hidden_layer.layout, packed, max_width)


@functools.lru_cache(maxsize=8)
def _make_plan(visible: Layout, hidden: Layout, packed: bytes, max_width: int) -> EliminationPlan:
    shape = (visible.num_features, hidden.num_features)
    flags = np.unpackbits(np.frombuffer(packed, np.uint8), count=math.prod(shape))
    connections = flags.reshape(shape).astype(bool)
    are_linked = connections
    for axis, layout in enumerate([visible, hidden]):
        first_features = np.cumsum(layout.widths) - layout.widths
        are_linked = np.logical_or.reduceat(are_linked, first_features, axis)
    links = np.argwhere(are_linked) + np.array([0, len(visible.sizes)])

    bit_counts = np.append(_bits_per_column(visible), _bits_per_column(hidden))
    ends = np.cumsum(bit_counts).tolist()
    bits = [tuple(range(end - count, end)) for end, count in zip(ends, bit_counts, strict=True)]
    scopes = bits + [bits[first] + bits[second] for first, second in links.tolist()]
    num_visible_bits = ends[len(visible.sizes) - 1]
    layers = [range(num_visible_bits), range(num_visible_bits, ends[-1])]
    graph = plans.make_plan(ends[-1], scopes, max_width, groups=layers)
    return EliminationPlan(graph, visible, hidden, connections, links)


def can_eliminate(params: RBM) -> bool:
    """Whether a model has connections to sum along, and only discrete units."""
    is_discrete = params.layer.layout.is_discrete and params.hidden_layer.layout.is_discrete
    return params.connections is not None and is_discrete


def choose_plan(params: RBM, max_units: int) -> EliminationPlan | None:
    """Returns the plan of a sum along the connections, if it is allowed and beats enumeration."""
    if not can_eliminate(params):
        return None
    plan = _plan_for(params, max_units)
    entries_per_state = max(params.weights.shape) / _TERMS_PER_ENTRY
    time_to_list = costs.time_to_list(fewest_bits(params), entries_per_state, max_units)
    return plan if costs.should_eliminate(plan.graph, time_to_list, max_units) else None


def check_width(params: RBM, max_units: int, remedy: str) -> None:
    """Raises if the connections are too wide to sum along. The error ends with the `remedy`."""
    plans.check_width(_plan_for(params, max_units).graph, max_units, "The connections have", remedy)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EliminationSolver:
    """A `Solver` that sums along a model's connections. It runs on one device."""

    params: RBM
    options: Options
    plan: EliminationPlan

    @property
    def _log_factors(self) -> Array:
        return _to_log_factors(self.params, self.plan)

    def log_z(self) -> Array:
        return sums.log_z(self.plan.graph, self._log_factors, self.options.progress)

    def log_z_and_gradient(self) -> tuple[Array, RBM]:
        """The products of units that are not connected are left at 0."""
        log_z, marginals = sums.log_z_and_marginals(
            self.plan.graph, self._log_factors, self.options.progress
        )
        return log_z, _to_gradient(self.params, self.plan, marginals)

    def log_z_and_derivative(self, direction: RBM) -> tuple[Array, Array]:
        log_z, gradient = self.log_z_and_gradient()
        return log_z, inner_product(gradient, direction)

    def covariance(self) -> Array:
        entries = self.plan.visible_entries
        return sums.covariance(self.plan.graph, self._log_factors, entries, self.options.progress)

    def draw(self, seeds: Array) -> Draws:
        bits = sums.draw(self.plan.graph, self._log_factors, seeds, self.options.progress)
        visible, _ = _to_codes(self.plan, bits)
        return Draws("visible", visible)

    def top_k(self, k: int) -> BestStates:
        scores, bits = sums.best_states(
            self.plan.graph, self._log_factors, k, self.options.progress
        )
        visible, hidden = _to_codes(self.plan, bits)
        params = self.params
        return BestStates(
            scores, params.layer.features(visible), params.hidden_layer.features(hidden)
        )


@host_or_jit
def _to_log_factors(params: RBM, plan: EliminationPlan) -> Array:
    nothing_and_forbidden = np.array([0, -np.inf], params.weights.dtype)
    parts = [params.weights.ravel(), params.visible_bias, params.hidden_bias, nothing_and_forbidden]
    return xp.concatenate(parts)[plan.sources]


@host_or_jit
def _to_gradient(params: RBM, plan: EliminationPlan, marginals: Array) -> RBM:
    """Each parameter is one entry of one factor, so its mean is that entry's probability."""
    ends = np.cumsum([params.weights.size, len(params.visible_bias), len(params.hidden_bias)])
    entries = np.flatnonzero(plan.sources >= 0).astype(np.int32)
    zeros = xp.zeros_like(marginals, shape=int(ends[-1]))
    means = xp.put(zeros, plan.sources[entries], marginals[entries])
    products, visible, hidden = xp.split(means, ends[:-1].tolist())
    products = products.reshape(params.weights.shape)
    return params.replace(weights=products, visible_bias=visible, hidden_bias=hidden)


@host_or_jit
def _to_codes(plan: EliminationPlan, bits: Array) -> tuple[Array, Array]:
    """Turns rows of bits into states of the visible layer and of the hidden one."""
    counts = np.append(_bits_per_column(plan.visible), _bits_per_column(plan.hidden))
    last_bits = np.cumsum(counts) - 1
    codes = bits[:, last_bits]
    for place in range(1, counts.max()):
        worth = np.where(place < counts, 2**place, 0).astype(bits.dtype)
        codes = codes + worth[None] * bits[:, np.maximum(last_bits - place, 0)]
    num_visible = len(plan.visible.sizes)
    return codes[:, :num_visible], codes[:, num_visible:]
