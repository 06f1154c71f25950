"""Elimination over general factors, in NumPy and compiled, against a table of every state."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jrbm.exact.elimination import plan as plans
from jrbm.exact.elimination import sums, traced
from jrbm.exact.elimination.blocks import make_schedule
from jrbm.exact.elimination.ordering import best_order
from tests.ising.oracle import grid_edges
from tests.oracle import assert_close

SEEDS = np.random.default_rng(0).integers(2**32, size=(2000, 2), dtype=np.uint32)


class Factors:
    """Random factors over up to three variables, of which some entries are forbidden."""

    def __init__(self, seed, count, num_factors, scale=1.0):
        rng = np.random.default_rng(seed)
        sizes = rng.integers(1, 4, num_factors).clip(max=count)
        scopes = [tuple(rng.permutation(count)[:size].tolist()) for size in sizes]
        scopes += [(variable,) for variable in range(count)]
        self.plan = plans.make_plan(count, scopes)
        self.states = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
        tables = [scale * rng.normal(size=2 ** len(scope)) for scope in scopes]
        for table in tables[::4]:
            table[rng.integers(1, len(table))] = -np.inf
        self.logs = np.concatenate(tables)
        starts = np.cumsum([0, *map(len, tables)])
        self.entries = np.column_stack(
            [
                start + self.states[:, scope] @ 2 ** np.arange(len(scope))[::-1]
                for start, scope in zip(starts, scopes, strict=False)
            ]
        )
        self.log_weights = self.logs[self.entries].sum(1)
        self.p = softmax(self.log_weights)
        weights = np.repeat(self.p, len(scopes))
        self.marginals = np.bincount(self.entries.ravel(), weights, len(self.logs))

    def ask(self, logs):
        return (
            sums.log_z(self.plan, logs, False),
            sums.log_z_and_marginals(self.plan, logs, False),
            sums.best_states(self.plan, logs, 6, False),
            sums.draw(self.plan, logs, SEEDS, False),
        )

    def check(self, answers, tolerance):
        log_z, (again, marginals), (scores, best), draws = answers
        assert_close([log_z, again], [logsumexp(self.log_weights)] * 2, tolerance, tolerance)
        assert_close(marginals, self.marginals, tolerance)
        worth = 2 ** np.arange(self.states.shape[1])
        expected = np.sort(self.log_weights[self.log_weights > -np.inf])[::-1][:6]
        found = self.log_weights[np.int64(best) @ worth]
        assert_close(found[: len(expected)], expected, tolerance, tolerance)
        assert_close(scores[: len(expected)], expected, tolerance, tolerance)
        assert (np.asarray(scores)[len(expected) :] < -1e25).all()
        assert (self.log_weights[np.int64(draws) @ worth] > -np.inf).all()
        assert_close(np.mean(draws, 0), self.p @ self.states, 0.05)


@pytest.fixture
def small_limits(monkeypatch):
    """Small models then merge their steps, and take many segments."""
    monkeypatch.setattr(plans, "_LEAST_SEGMENT_SIZE", 1)
    monkeypatch.setattr(plans, "ENTRIES_PER_CONTRACTION", 1)


@pytest.mark.parametrize("scale", [1, 100, 1000], ids=["weights", "either", "logs"])
def test_random_factors_in_numpy(scale, small_limits):
    for seed, (count, density) in enumerate(itertools.product([1, 2, 5, 9, 13], [0, 1, 2, 3])):
        factors = Factors(seed, count, count * density, scale)
        factors.check(factors.ask(factors.logs), 1e-10)


@pytest.mark.slow
def test_compiled_in_many_blocks_and_segments(small_limits):
    factors = Factors(0, 16, 90, 0.3)
    assert len(plans.split_into_segments(factors.plan.contractions)) > 2
    answers = jax.jit(factors.ask)(np.float32(factors.logs))
    factors.check(answers, 1e-5)
    np.testing.assert_array_equal(answers[-1], factors.ask(factors.logs)[-1])


def test_weights_that_underflow_only_in_a_product_are_kept():
    """Each factor is well within float64's range, but a state's weight is e^-1500 on the way."""
    scopes = [(0,)] * 10
    logs = np.array([0, -300.0] * 5 + [-300.0, 0] * 5)
    log_z, marginals = sums.log_z_and_marginals(plans.make_plan(1, scopes), logs, False)
    assert_close(log_z, np.log(2) - 1500, 1e-12)
    assert_close(marginals, np.full(20, 0.5), 1e-12)


@pytest.mark.parametrize(
    ("edges", "width"),
    [
        ([(child, (child - 1) // 2) for child in range(1, 1023)], 1),
        ([(0, leaf) for leaf in range(1, 2000)], 1),
        (grid_edges(12, 12), 12),
        (grid_edges(5, 100), 6),
        (list(itertools.combinations(range(50), 2)), 49),
    ],
    ids=["tree", "star", "square", "strip", "clique"],
)
def test_orders_are_narrow_in_any_numbering(edges, width):
    count = np.max(edges) + 1
    renumbered = np.random.default_rng(0).permutation(count)[np.array(edges)]
    order = best_order(count, renumbered.tolist(), max_width=width)
    assert sorted(order.variables) == list(range(count))
    assert order.width <= width


def plan_of(edges):
    count = np.max(edges) + 1
    scopes = [(variable,) for variable in range(count)] + list(map(tuple, np.array(edges).tolist()))
    return plans.make_plan(count, scopes)


@pytest.mark.parametrize(
    "edges",
    [
        grid_edges(1, 1000),
        [(child, (child - 1) // 2) for child in range(1, 1023)],
        [*grid_edges(1, 500), *[(spine, 500 + spine) for spine in range(500)]],
    ],
    ids=["chain", "tree", "comb"],
)
def test_a_beam_moves_few_variables_at_each_turn(edges):
    """Its time is then in step with the number of variables."""
    assert max(plan_of(edges).slots) <= np.log2(len(edges)) + 2


def test_an_accelerators_blocks_lose_no_accuracy():
    """A block of 2^15 terms is summed into four entries."""
    plan = plan_of(list(itertools.combinations(range(17), 2)))
    logs = np.float32(0.05 * np.random.default_rng(0).normal(size=plan.factor_sizes.sum()))
    schedule = make_schedule(plan, is_cpu=False)
    assert schedule.block_bits == 15
    _, marginals = jax.jit(traced.marginals)(schedule, logs)
    _, expected = sums.log_z_and_marginals(plan, np.float64(logs), False)
    np.testing.assert_allclose(marginals, expected, atol=3e-7, rtol=0)


@pytest.mark.parametrize(
    "question",
    [
        sums.log_z,
        sums.log_z_and_marginals,
        lambda plan, logs, progress: sums.best_states(plan, logs, 2, progress),
    ],
)
def test_blocks_follow_the_platform_of_an_export(question):
    plan = plan_of(grid_edges(12, 12))
    logs = np.zeros(plan.factor_sizes.sum(), np.float32)
    function = jax.jit(lambda logs: question(plan, logs, False))
    for platform in ("cpu", "cuda"):
        text = jax.export.export(function, platforms=[platform])(logs).mlir_module()
        for is_cpu in (True, False):
            arena = f"tensor<{make_schedule(plan, is_cpu=is_cpu).arena_size}xf32>"
            assert (arena in text) == (is_cpu == (platform == "cpu"))


@pytest.mark.slow
def test_second_derivatives_through_a_scan():
    factors = Factors(1, 5, 6)
    direction = np.random.default_rng(0).normal(size=len(factors.logs))
    of_states = direction[factors.entries].sum(1)
    mean = factors.p @ of_states
    variance = factors.p @ (of_states - mean) ** 2
    logs, direction = np.float32(factors.logs), np.float32(direction)

    def log_z(step):
        return sums.log_z(factors.plan, logs + step * direction, False)

    def mapped(step):
        return jax.lax.map(log_z, step * np.float32([1, 2])).sum()

    def scaled(scale, step):
        return jax.lax.scan(lambda total, x: (total + scale * log_z(x), None), 0.0, step[None])[0]

    def derivatives(step):
        # The inner gradient of the last does not pass through the sum.
        mixed = jax.grad(jax.grad(scaled), argnums=1)(1.0, step)
        return jax.grad(jax.grad(mapped))(step), jax.hessian(mapped)(step), mixed

    assert_close(jax.jit(derivatives)(0.0), [5 * variance, 5 * variance, mean], 1e-4)
