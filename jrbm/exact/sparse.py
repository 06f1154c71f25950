"""Sums that take out one bit at a time, as a `Graph` plans it.

The pass forward gives log Z. One back through the same steps gives the moments, or chooses each bit
given the later ones: at random for a sample, or the likelier way.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.enumeration.solver import EnumerationSolver
from jrbm.exact.enumeration.tiles import MAX_UNITS
from jrbm.exact.graphs import Graph, Steps, make_graph
from jrbm.exact.interface import BestStates, Draws, slope_along
from jrbm.exact.options import Options
from jrbm.model.centring import with_finite_biases
from jrbm.model.rbm import RBM, fewest_bits
from jrbm.runtime import machine, random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import padded_count
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, is_traced
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.maths import dot, sigmoid

# The states of a table are numbered in int32.
MOST_WIDTH = 29
# What one step holds beside the stack.
_WORKING_TABLES = 6
_LEAST_DRAWS = 256


# The kernels list about 2 to this power states in the time that a sparse sum takes for one entry.
_LISTING_LEAD = 5
# It is static and hashable. Outside this file only its `width` and `terms` are read.
EliminationPlan = Graph


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Pass:
    graph: Graph
    progress: bool | None


def can_eliminate(params: RBM) -> bool:
    """Whether a model has connections to sum along, and only discrete units."""
    is_discrete = params.layer.layout.is_discrete and params.hidden_layer.layout.is_discrete
    return params.connections is not None and is_discrete


def choose_plan(params: RBM, max_units: int) -> EliminationPlan | None:
    """Returns the plan of a sum along the connections, if it is allowed and beats enumeration."""
    if not can_eliminate(params):
        return None
    graph = make_graph(params.layer.layout, params.hidden_layer.layout, params.connections)
    if graph.width > min(max_units, MOST_WIDTH):
        return None
    bits = fewest_bits(params)
    if bits > min(max_units, MAX_UNITS):
        return graph
    if bits <= graph.width + _LISTING_LEAD:
        return None
    return (
        graph if memory_needed(graph, params.weights.dtype, True) < machine.memory_size() else None
    )


def check_width(params: RBM, max_units: int, remedy: str) -> None:
    """Raises if the connections are too wide to sum along."""
    graph = make_graph(params.layer.layout, params.hidden_layer.layout, params.connections)
    if graph.width <= min(max_units, MOST_WIDTH):
        return
    if graph.width > MOST_WIDTH:
        limit = f"whose tables no memory holds (the limit is {MOST_WIDTH}). Use fewer connections"
    else:
        limit = f"more than max_units={max_units}. Pass max_units={graph.width}"
    raise ValueError(f"The connections have a width of {graph.width}, {limit}, or {remedy}.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EliminationSolver:
    """A `Solver` that sums along a model's connections."""

    params: RBM
    options: Options
    plan: EliminationPlan

    def log_z(self) -> Array:
        return log_z(self.params, _Pass(self.plan, self.options.progress))

    def log_z_and_gradient(self) -> tuple[Array, RBM]:
        return log_z_and_gradient(self.params, _Pass(self.plan, self.options.progress))

    def log_z_and_slope(self, direction: RBM) -> tuple[Array, Array]:
        value, gradient = self.log_z_and_gradient()
        return value, slope_along(gradient, direction)

    def draw(self, seeds: Array) -> Draws:
        return Draws("visible", draw(self.params, _Pass(self.plan, self.options.progress), seeds))

    def top_k(self, k: int) -> BestStates:
        if k > 1:
            return self._enumerating().top_k(k)
        params = xp.stop_gradient(self.params)
        return BestStates(*likeliest(params, _Pass(self.plan, self.options.progress)))

    def covariance(self) -> Array:
        return self._enumerating().covariance()

    def _enumerating(self) -> EnumerationSolver:
        if fewest_bits(self.params) > 32:
            raise ValueError("This question cannot follow the connections. Use a smaller model.")
        return EnumerationSolver(self.params.replace(connections=None), self.options)


def memory_needed(graph: Graph, dtype: Any, with_gradient: bool) -> int:
    """In bytes."""
    (num_chunks, size), depth = graph.steps.bit.shape, int(graph.steps.level.max()) + 1
    tables = _WORKING_TABLES + 2 * depth + with_gradient * (2 * num_chunks * depth + size)
    return tables * np.dtype(dtype).itemsize << graph.width + 1


def _check_memory(graph: Graph, dtype: Any, with_gradient: bool) -> None:
    machine.check_memory(
        memory_needed(graph, dtype, with_gradient),
        f"The connections have a width of {graph.width}, so the sum",
        "Use fewer connections, or estimate_log_partition.",
    )


def _partner(table: Array, bit: Array) -> Array:
    """`table[states ^ bit]`. Two shifted slices are quicker than a gather, and in reverse too."""
    size = len(table)
    padded = jnp.pad(table, size // 2)
    below, above = (lax.dynamic_slice(padded, [size // 2 + x], [size]) for x in (-bit, bit))
    return jnp.where(jnp.arange(size, dtype=np.int32) & bit != 0, below, above)


def _matches(step: Steps, table: Array) -> list[Array]:
    """Which terms hold, for each setting of a state's high bits and of its low ones."""
    low = 2 ** (len(table).bit_length() // 2)
    halves = (np.arange(0, len(table), low), -low), (np.arange(low), low - 1)
    return [
        ((jnp.int32(states)[:, None] ^ step.values[None]) & (step.masks[None] & own) == 0).astype(
            table.dtype
        )
        for states, own in halves
    ]


@jax.custom_jvp
def _log_add(own: Array, other: Array) -> Array:
    return jnp.maximum(own, other) + jnp.log1p(jnp.exp(-jnp.abs(own - other)))


@_log_add.defjvp
def _log_add_jvp(logs: tuple[Array, ...], changes: tuple[Array, ...]) -> Any:
    # The stock rule's shares add up to 2 where both terms are forbidden.
    gap = logs[0] - logs[1]
    return _log_add(*logs), sigmoid(gap) * changes[0] + sigmoid(-gap) * changes[1]


def _sum_out(join: Partial, stack: Array, step: Steps) -> tuple[Array, tuple[Array, Array]]:
    """The new stack, the log weight taken out of it, and the bit's log odds given its table.

    `join` adds two log weights, or takes the larger.
    """
    high, low = _matches(step, stack[0])
    own = dot(high * step.parameters[None], low.T).ravel()
    table = own + jnp.where(step.is_leaf, 0, stack[step.level])
    top, other = lax.stop_gradient(table.max()), _partner(table, step.bit)
    summed = join(table - top, other - top)
    siblings = jnp.where(step.level == step.target, 0, stack[step.target])
    stack = stack.at[step.target].set(summed + siblings)
    return stack, (top + jnp.where(step.is_root, stack[0, 0], 0), table - other)


def _spread(shares: Array, taken: tuple[Steps, Array]) -> tuple[Array, Array]:
    """From the distribution over a parent's table to its child's, and the terms' means."""
    step, odds = taken
    given = jnp.where(step.is_root, 1 / len(odds), shares[step.target])
    own = (given + _partner(given, step.bit)) * sigmoid(odds)
    high, low = _matches(step, odds)
    means = (high * dot(own.reshape(len(high), -1), low)).sum(0)
    return shares.at[step.level].set(own), means


def _choose(seeds: Array | None, states: Array, taken: tuple[Steps, Array]) -> tuple[Array, Array]:
    """From each draw's state in a parent's table to that in its child's, and the child's bit."""
    step, odds = taken
    given = jnp.where(step.is_root, 0, states[step.target]) | step.bit
    is_on = odds[given] > 0
    if seeds is not None:
        coins = random.uniform(random.fold(seeds, step.turn), 1, odds.dtype)[:, 0]
        is_on = coins * (1 + jnp.exp(-odds[given])) <= 1
    return states.at[step.level].set(jnp.where(is_on, given, given ^ step.bit)), is_on


def _chunk(steps: Steps, index: Array) -> Steps:
    return jax.tree.map(lambda field: field[index], steps)


def _forward(steps: Steps, join: Partial, index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
    stack, logs, saved = carry
    saved = saved if saved is None else saved.at[index].set(stack)
    stack, found = lax.scan(partial(_sum_out, join), stack, _chunk(steps, index))
    return stack, logs.at[index].set(found[0].sum()), saved


def _backward(
    step: Partial,
    steps: Steps,
    join: Partial,
    saved: Array,
    turn: Array,
    carry: tuple[Array, Array],
) -> tuple[Array, Array]:
    index = len(saved) - 1 - turn
    chunk = _chunk(steps, index)
    odds = lax.scan(partial(_sum_out, join), saved[index], chunk)[1][1]
    levels, found = lax.scan(step, carry[0], (chunk, odds), reverse=True)
    return levels, carry[1].at[index].set(found)


@host_or_jit
def _with_values(params: RBM, graph: Graph) -> Steps:
    """The steps, with the parameters' values in place of their numbers."""
    extra = np.array([0, -np.inf], params.weights.dtype)
    extended = with_finite_biases(params.replace(hidden_bias=xp.append(params.hidden_bias, extra)))
    flat = xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(extended)])
    return graph.steps._replace(parameters=flat[graph.steps.parameters])


def _passes(
    params: RBM,
    options: _Pass,
    back: Partial | None = None,
    start: Any = None,
    join: Any = _log_add,
) -> tuple[Array, Any]:
    """The log of the sum, and what `back` gives for each step, from `start(stack, steps)`."""
    graph, dtype = options.graph, params.weights.dtype
    assert graph is not None
    _check_memory(graph, dtype, back is not None)
    steps, count = _with_values(params, graph), len(graph.steps.bit)
    shape = int(graph.steps.level.max()) + 1, 2 << graph.width
    carry = (
        jnp.zeros(shape, dtype),
        np.zeros(count, dtype),
        back and jnp.zeros((count, *shape), dtype),
    )
    with Progress(f"Width {graph.width}", count * (3 if back else 1), options.progress) as bar:
        stack, logs, saved = run_loop(Partial(_forward, steps, Partial(join)), carry, count, bar)
        bar.weight, found = 2, None
        if back is not None:
            step = Partial(_backward, back, steps, Partial(join), saved)
            found = run_loop(step, start(stack, steps), count, bar)[1]
    return _total(logs), found


_total = host_or_jit(lambda logs: logs.sum())


@host_or_jit
def _read_means(params: RBM, graph: Graph, means: Array, log_z: Array) -> RBM:
    count, num_hidden = shape = graph.connections.shape
    ends = np.cumsum([math.prod(shape), count, num_hidden]).tolist()
    flat = xp.put(xp.zeros_like(means, shape=ends[-1] + 2), graph.steps.parameters, means)
    both, visible, hidden, _ = xp.split(nan_unless(~xp.isnan(log_z), flat), ends)
    return params.replace(weights=both.reshape(shape), visible_bias=visible, hidden_bias=hidden)


def log_z_and_gradient(params: RBM, options: _Pass) -> tuple[Array, RBM]:
    """The products of units that are not connected are left at 0."""
    value, means = _passes(
        params, options, Partial(_spread), lambda stack, x: (stack, x.parameters)
    )
    return value, _read_means(params, options.graph, means, value)


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def log_z(params: RBM, options: _Pass) -> Array:
    return _passes(params, options)[0]


@log_z.defjvp
def _log_z_jvp(options: _Pass, primals: tuple[RBM], tangents: tuple[RBM]) -> Any:
    value, gradient = log_z_and_gradient(primals[0], options)
    return value, slope_along(gradient, tangents)


@host_or_jit
def _read_states(graph: Graph, bits: Array, value: Array) -> list[Array]:
    """The codes of both layers, for each draw."""
    rows, most = np.argsort(graph.steps.turn.ravel()), max(map(len, graph.places))
    own = bits.reshape(len(rows), bits.shape[2]).astype(value.dtype)
    places = np.array([np.resize(turns, most) for turns in graph.places])
    worth = np.array(
        [[2**bit * (bit < len(turns)) for bit in range(most)] for turns in graph.places]
    )
    codes = (own[rows[places]] * worth[:, :, None].astype(value.dtype)).sum(1).T
    return xp.split(nan_unless(~xp.isnan(value), codes), [len(graph.layouts[0].sizes)], 1)


def _chosen(params: RBM, options: _Pass, seeds: Array | None) -> tuple[Array, ...]:
    count, join = (1, jnp.maximum) if seeds is None else (len(seeds), _log_add)

    def start(stack: Array, steps: Steps) -> tuple[Array, Array]:
        return np.zeros((len(stack), count), np.int32), np.zeros((*steps.bit.shape, count), bool)

    value, bits = _passes(params, options, Partial(_choose, seeds), start, join)
    return value, *_read_states(options.graph, bits, value)


def draw(params: RBM, options: _Pass, seeds: Array) -> Array:
    """Independent visible states."""
    spare = 0 if is_traced(params, seeds) else padded_count(len(seeds), _LEAST_DRAWS) - len(seeds)
    return _chosen(params, options, xp.pad(seeds, ((0, spare), (0, 0))))[1][: len(seeds)]


def likeliest(params: RBM, options: _Pass) -> tuple[Array, Array, Array]:
    """As `ranking.likeliest`, for one state."""
    value, v, h = _chosen(params, options, None)
    return value[None], params.layer.features(v), params.hidden_layer.features(h)
