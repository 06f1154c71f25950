"""log Z and its gradient by summing out one bit at a time, as a `Graph` plans it."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm._base import Progress, checks, dot, jit_once, nan_unless, run, sigmoid
from jrbm._exact.graphs import Graph, Steps
from jrbm._exact.sums import Options, slope_along
from jrbm._model import RBM, Moments, with_finite_biases

# The states of a table are numbered in int32.
MOST_WIDTH = 29
# What one step holds beside the stack.
_WORKING_TABLES = 6


def memory_needed(graph: Graph, dtype: Any, with_gradient: bool) -> int:
    """In bytes."""
    (num_chunks, size), depth = graph.steps.bit.shape, int(graph.steps.level.max()) + 1
    tables = _WORKING_TABLES + 2 * depth + with_gradient * (2 * num_chunks * depth + size)
    return tables * np.dtype(dtype).itemsize << graph.width + 1


def check_memory(graph: Graph, dtype: Any, with_gradient: bool) -> None:
    checks.check_memory(
        memory_needed(graph, dtype, with_gradient),
        f"The connections have a width of {graph.width}, so the sum",
        "Use fewer connections, or estimate_log_partition.",
    )


def _partner(table: jax.Array, bit: jax.Array) -> jax.Array:
    """`table[states ^ bit]`. Two shifted slices are quicker than a gather, and in reverse too."""
    size = len(table)
    padded = jnp.pad(table, size // 2)
    below, above = (lax.dynamic_slice(padded, [size // 2 + x], [size]) for x in (-bit, bit))
    return jnp.where(jnp.arange(size, dtype=np.int32) & bit != 0, below, above)


def _matches(step: Steps, table: jax.Array) -> list[jax.Array]:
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
def _log_add(own: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.maximum(own, other) + jnp.log1p(jnp.exp(-jnp.abs(own - other)))


@_log_add.defjvp
def _log_add_jvp(logs: tuple[jax.Array, ...], changes: tuple[jax.Array, ...]) -> Any:
    # The stock rule's shares add up to 2 where both terms are forbidden.
    gap = logs[0] - logs[1]
    return _log_add(*logs), sigmoid(gap) * changes[0] + sigmoid(-gap) * changes[1]


def _sum_out(stack: jax.Array, step: Steps) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The new stack, the log weight taken out of it, and the bit's log odds given its table."""
    high, low = _matches(step, stack[0])
    own = dot(high * step.parameters[None], low.T).ravel()
    table = own + jnp.where(step.is_leaf, 0, stack[step.level])
    top, other = lax.stop_gradient(table.max()), _partner(table, step.bit)
    summed = _log_add(table - top, other - top)
    siblings = jnp.where(step.level == step.target, 0, stack[step.target])
    stack = stack.at[step.target].set(summed + siblings)
    return stack, (top + jnp.where(step.is_root, stack[0, 0], 0), table - other)


def _spread(shares: jax.Array, taken: tuple[Steps, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """From the distribution over a parent's table to its child's, and the terms' means."""
    step, odds = taken
    given = jnp.where(step.is_root, 1 / len(odds), shares[step.target])
    own = (given + _partner(given, step.bit)) * sigmoid(odds)
    high, low = _matches(step, odds)
    means = (high * dot(own.reshape(len(high), -1), low)).sum(0)
    return shares.at[step.level].set(own), means


def _chunk(steps: Steps, index: jax.Array) -> Steps:
    return jax.tree.map(lambda field: field[index], steps)


def _forward(steps: Steps, index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
    stack, logs, saved = carry
    saved = saved if saved is None else saved.at[index].set(stack)
    stack, found = lax.scan(_sum_out, stack, _chunk(steps, index))
    return stack, logs.at[index].set(found[0].sum()), saved


def _backward(
    steps: Steps, saved: jax.Array, turn: jax.Array, carry: tuple[jax.Array, ...]
) -> tuple[jax.Array, ...]:
    (shares, means), index = carry, len(saved) - 1 - turn
    chunk = _chunk(steps, index)
    odds = lax.scan(_sum_out, saved[index], chunk)[1][1]
    shares, found = lax.scan(_spread, shares, (chunk, odds), reverse=True)
    return shares, means.at[index].set(found)


@jit_once(static_argnums=2)
def _start(params: RBM, graph: Graph, saves: bool) -> tuple[Steps, tuple[Any, ...]]:
    """The steps, with the parameters' values in place of their numbers, and the first carry."""
    steps, dtype = graph.steps, params.weights.dtype
    extended = params.replace(
        hidden_bias=jnp.append(params.hidden_bias, np.array([0, -np.inf], dtype))
    )
    flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(with_finite_biases(extended))])
    stack = jnp.zeros_like(flat, shape=(steps.level.max() + 1, 2 << graph.width))
    logs = jnp.zeros_like(flat, shape=len(steps.bit))
    saved = jnp.zeros_like(flat, shape=(len(logs), *stack.shape)) if saves else None
    return steps._replace(parameters=flat[steps.parameters]), (stack, logs, saved)


@jit_once
def _read_means(graph: Graph, means: jax.Array, log_z: jax.Array) -> Moments:
    count, num_hidden = shape = graph.connections.shape
    ends = np.cumsum([math.prod(shape), count, num_hidden])
    flat = jnp.zeros_like(means, shape=ends[-1] + 2).at[graph.steps.parameters].set(means)
    both, visible, hidden, _ = jnp.split(nan_unless(~jnp.isnan(log_z), flat), ends)
    return Moments(visible, hidden, both.reshape(shape))


def _sum(params: RBM, options: Options, with_gradient: bool) -> Any:
    graph = options.graph
    assert graph is not None
    check_memory(graph, params.weights.dtype, with_gradient)
    steps, carry = _start(params, graph, with_gradient)
    count = len(steps.bit)
    with Progress(f"Width {graph.width}", count * (1 + 2 * with_gradient), options.progress) as bar:
        stack, logs, saved = run(Partial(_forward, steps), carry, count, bar)
        if not with_gradient:
            return logs.sum()
        bar.weight = 2
        _, means = run(Partial(_backward, steps, saved), (stack, steps.parameters), count, bar)
    return logs.sum(), _read_means(graph, means, logs.sum())


def log_z_and_moments(params: RBM, options: Options) -> tuple[jax.Array, Moments]:
    """The products of units that are not connected are left at 0."""
    return _sum(params, options, True)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_z(params: RBM, options: Options) -> jax.Array:
    return _sum(params, options, False)


@log_z.defjvp
def _log_z_jvp(options: Options, primals: tuple[RBM], tangents: tuple[RBM]) -> Any:
    value, means = log_z_and_moments(primals[0], options)
    return value, slope_along((means.visible_hidden, means.visible, means.hidden), tangents)
