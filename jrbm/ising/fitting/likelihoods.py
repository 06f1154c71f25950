"""The two measures of fit. Each gives a mean over the rows, and its gradient, in float64.

Both are concave in the couplings and the fields, so each has one maximum.
"""

from functools import partial
from typing import TypeAlias

import numpy as np

from jrbm.exact.options import Options
from jrbm.ising import remedies
from jrbm.ising.fitting.rows import Rows
from jrbm.ising.solvers import choose_solver
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.weights import LogWeight
from jrbm.runtime.maths import dot

# A value, and its derivative in each coupling and each field.
Score: TypeAlias = tuple[float, SpinForm]

# A dense product is the quicker if more than this share of a matrix's entries are edges.
_MIN_DENSE_SHARE = 1 / 64


def _is_dense(edges: np.ndarray, num_spins: int) -> bool:
    return 2 * len(edges) > _MIN_DENSE_SHARE * num_spins**2


def _edge_sums(edges: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns `left[i]·right[j] + left[j]·right[i]` for each edge `(i, j)`, summed along rows."""
    first, second = edges.T
    if _is_dense(edges, len(left)):
        products = np.asarray(dot(left, right.T))
        return products[first, second] + products[second, first]
    one_way = np.einsum("er,er->e", left[first], right[second])
    return one_way + np.einsum("er,er->e", left[second], right[first])


class PseudoLikelihood:
    """`Σ over spins of log p(s | all others)` (Besag 1975), which needs no log Z.

    It is a logistic regression of each spin on its neighbours, with one coupling for both ends of
    an edge. With enough rows, it has its maximum where the likelihood does.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __call__(self, form: SpinForm) -> Score:
        matrix = form.sparse_matrix
        is_dense = _is_dense(form.edges, form.num_spins)
        pulls_of = partial(dot, matrix.toarray()) if is_dense else matrix.dot
        value = 0.0
        of_couplings = np.zeros(len(form.edges))
        of_fields = np.zeros(form.num_spins)
        for spins, shares in self._rows.batches():
            # The log odds of each spin's own value.
            log_odds = 2 * spins * (pulls_of(spins) + form.fields[:, None])
            smaller_odds = np.exp(-np.abs(log_odds))
            value += ((np.minimum(log_odds, 0) - np.log1p(smaller_odds)).sum(0) * shares).sum()
            chance_of_other = np.where(log_odds > 0, smaller_odds, 1) / (1 + smaller_odds)
            residuals = 2 * shares * spins * chance_of_other
            of_couplings += _edge_sums(form.edges, residuals, spins)
            of_fields += residuals.sum(1)
        return value, SpinForm(of_couplings, of_fields, form.edges)


class Likelihood:
    """The exact `log p(s)`. At its maximum, the model has the data's means on spins and edges."""

    def __init__(self, rows: Rows, edges: np.ndarray, options: Options) -> None:
        self._options = options
        self._means = rows.means
        self._products = np.zeros(len(edges))
        for spins, shares in rows.batches():
            self._products += _edge_sums(edges, shares / 2 * spins, spins)

    def __call__(self, form: SpinForm) -> Score:
        log_weight = LogWeight(form.couplings, form.fields, form.edges, (-1, 1), np.dtype(float))
        solver = choose_solver(log_weight, self._options, remedies.FIT)
        log_z, products, means = solver.log_z_and_means()
        mean_log_weight = dot(form.couplings, self._products) + dot(form.fields, self._means)
        value = float(mean_log_weight - log_weight.left_out - log_z)
        return value, SpinForm(self._products - products, self._means - means, form.edges)
