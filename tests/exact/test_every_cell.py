"""Every exact function, with every kind of layer, with evidence, connections and a mesh."""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrbm
from tests.joint import MODELS
from tests.oracle import assert_close

KEY, COUNT = jax.random.key(0), 8192
DISCRETE = ("binary", "categorical")
LIMITS = " ".join((Path(__file__).parents[2] / "docs" / "limits.md").read_text().split())


def ends(state):
    return state[0] * state[-1] + state[0]


class Cell:
    """A model, some rows or none, and the options of a call."""

    def __init__(self, kind, options):
        self.truth, self.options, self.is_traced = MODELS[kind](), {}, "jit" in options
        truth, self.params = self.truth, self.truth.params
        self.is_discrete = kind in DISCRETE
        if "connections" in options:
            chain = np.isin(truth.visible.columns[:, None] - truth.hidden.columns, (0, 1))
            truth.w *= chain
            self.params = self.params.replace(connections=chain)
        if "mesh" in options:
            self.options["mesh"] = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))
        self.rows, self.evidence = truth.draw(2), {}
        self.tables = [truth.given()]
        if "evidence" in options:
            self.rows[0, 1:], self.rows[1, 1] = np.nan, np.nan
            self.evidence = {"v": self.rows, "observed": ~np.isnan(self.rows)}
            self.tables = list(map(truth.given, self.rows))

    def call(self, function, *args, follows_graph=True, **more):
        # Too few units to list a layer, so that the sum must follow the connections.
        is_sparse = follows_graph and self.is_discrete and self.params.connections is not None
        own = functools.partial(function, **self.options, **more, max_units=4 if is_sparse else 32)
        return (jax.jit if self.is_traced else lambda f: f)(lambda p: own(p, *args))(self.params)

    def ask(self, function, **more):
        """With a leading axis for the rows, whether or not there are any."""
        found = self.call(function, **self.evidence, **more)
        return found if self.evidence else jax.tree.map(lambda x: np.asarray(x)[None], found)

    def of_rows(self, function):
        return self.call(function, self.rows, observed=self.evidence.get("observed"))

    def each_row(self):
        return map(self.truth.given, self.rows)


def log_marginal(cell):
    assert_close(cell.of_rows(jrbm.log_marginal), cell.truth.log_p(cell.rows), 2e-5)


def log_partition(cell):
    assert_close(cell.call(jrbm.log_partition), cell.truth.log_z())


def free_energy(cell):
    assert_close(cell.of_rows(jrbm.free_energy), [-x.log_z for x in cell.each_row()], 2e-5)


def hidden_mean(cell):
    assert_close(cell.of_rows(jrbm.hidden_mean), [x.moments()[1] for x in cell.each_row()])


def impute(cell):
    if not cell.evidence:
        # Whole rows would come back as they are. These holes differ from those of evidence.
        cell.rows[0, 0], cell.rows[1, [0, -1]] = np.nan, np.nan
    observed = ~np.isnan(cell.rows)
    assert not observed.all(1).any()
    found = cell.call(jrbm.impute, cell.rows, observed)
    assert_close(found, [x.moments()[0] for x in cell.each_row()])


def moments(cell):
    found = cell.ask(jrbm.moments)
    visible, hidden, both = zip(*(x.moments() for x in cell.tables), strict=True)
    assert_close(found.visible, visible)
    assert_close(found.hidden, hidden)
    mask = cell.params.connections
    assert_close(found.visible_hidden, both if mask is None else np.where(mask, both, 0))


def covariance(cell):
    found = cell.ask(jrbm.covariance, follows_graph=False)
    assert_close(found, [x.covariance() for x in cell.tables], 2e-5)


def entropy(cell):
    assert_close(cell.ask(jrbm.entropy, layer="joint"), [x.entropy() for x in cell.tables], 2e-5)


def expectation(cell):
    layer = "hidden" if "g" in cell.truth.visible.kinds else "visible"
    found = cell.ask(functools.partial(jrbm.expectation, ends), layer=layer, follows_graph=False)
    assert_close(found, [x.mean_of(ends, layer) for x in cell.tables])


def sample(cell):
    found = cell.ask(lambda p, **more: jnp.moveaxis(jrbm.sample(KEY, p, COUNT, **more), 0, -2))
    for draws, table in zip(np.float64(found), cell.tables, strict=True):
        features, pairs = cell.truth.visible.plain_features(draws), table.covariance()
        errors = 5 * np.sqrt(np.diag(pairs) / COUNT) + 1e-5
        assert (abs(features.mean(0) - table.moments()[0]) < errors).all()
        assert_close(np.cov(features.T), pairs, 0.06 * pairs.max())


def most_probable(cell):
    found = jax.tree.map(
        lambda x: np.asarray(x, float), cell.ask(jrbm.most_probable, layer="joint")
    )
    for v, h, log_p, table in zip(*jax.tree.leaves(found), cell.tables, strict=True):
        own = cell.truth.log_weights(v, h)[0]
        assert_close(log_p, own - table.log_z, 2e-5)
        # A mode lies between the nodes.
        assert 0 <= own - table.log_weights.max() + 1e-5 < (2e-5 if cell.is_discrete else 0.3)


FUNCTIONS = [log_partition, log_marginal, free_energy, hidden_mean, impute, moments, covariance]
FUNCTIONS += [entropy, expectation, sample, most_probable]
PLAIN = ["", "evidence", "connections", "evidence connections"]
COMPILED = ["mesh", "evidence connections mesh", "evidence jit"]


def compiled_cells():
    """Each cell compiles a program, so a kind and a function meet under one set of options alone.

    The options rotate, so that each also meets every kind and every function. Only the two discrete
    kinds follow a graph, so where neither gets connections the binary one has a second cell.
    """
    cells = []
    for column, check in enumerate(FUNCTIONS):
        options_of = {
            kind: COMPILED[(row + column) % len(COMPILED)] for row, kind in enumerate(MODELS)
        }
        cells += [(kind, options, check) for kind, options in options_of.items()]
        if not any("connections" in options_of[kind] for kind in DISCRETE):
            cells.append(("binary", "evidence connections mesh", check))
    return cells


COMPILED_CELLS = compiled_cells()


@pytest.mark.parametrize("check", FUNCTIONS)
@pytest.mark.parametrize("options", PLAIN)
@pytest.mark.parametrize("kind", MODELS)
def test_a_cell_is_right(kind, options, check):
    check(Cell(kind, options))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options", "check"), COMPILED_CELLS)
def test_a_compiled_cell_is_right(kind, options, check, cpu_devices):
    check(Cell(kind, options))


def test_the_compiled_cells_cover_every_pair():
    every_cell = list(itertools.product(MODELS, COMPILED, FUNCTIONS))
    assert pairs_in(COMPILED_CELLS) == pairs_in(every_cell)


def test_each_function_follows_a_graph_on_a_mesh():
    on_a_graph = {
        check
        for kind, options, check in COMPILED_CELLS
        if "connections" in options and kind in DISCRETE
    }
    assert on_a_graph == set(FUNCTIONS)


def pairs_in(cells):
    return {pair for cell in cells for pair in itertools.combinations(cell, 2)}


@pytest.mark.parametrize(
    ("kind", "function", "options", "cause"),
    [
        ("correlated", jrbm.entropy, {"layer": "visible"}, "continuous"),
        ("double", functools.partial(jrbm.expectation, ends), {"layer": "hidden"}, "continuous"),
    ],
)
def test_the_other_cells_are_refused_as_documented(kind, function, options, cause):
    cell = Cell(kind, "connections")
    with pytest.raises(ValueError, match=cause):
        function(cell.params, **cell.options | options)
    assert cause in LIMITS
