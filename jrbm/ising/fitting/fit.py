"""Fits an Ising model by L-BFGS, on the exact likelihood or on the pseudo-likelihood."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from jrbm.exact.options import Options
from jrbm.ising import inputs, solvers
from jrbm.ising.fitting.likelihoods import Likelihood, PseudoLikelihood, Score
from jrbm.ising.fitting.rows import Rows, read_graph, read_rows
from jrbm.ising.model import Ising
from jrbm.ising.sweeps.form import SpinForm
from jrbm.runtime.arrays import ArrayLike, concrete
from jrbm.runtime.checks import check_choice, check_count
from jrbm.runtime.loops import Progress

_METHODS = ("exact", "pseudolikelihood")
# A fit has converged once no derivative is larger, in units of its term's deviation in the data.
_TOLERANCE = 1e-5
# The fields get this share of `l2`, which only keeps that of a constant column finite.
_FIELD_PENALTY_SHARE = 0.01
# A term that hardly varies in the data is scaled as if it had this variance.
_MIN_VARIANCE = 1e-4
_REMEMBERED_STEPS = 20
_BAR_LENGTH = 100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class IsingFit:
    """The result of `jrbm.ising.fit`.

    Attributes:
        model: The fitted model, in the data's own values, and with a frame's columns as labels.
        method: What was maximised: "exact" or "pseudolikelihood".
        converged: Whether the maximum was reached. If not, raise `max_steps` or `l2`.
    """

    model: Ising
    method: str = dataclasses.field(metadata={"static": True})
    converged: bool = dataclasses.field(metadata={"static": True})


def fit(
    data: ArrayLike,
    *,
    edges: ArrayLike | None = None,
    l2: float | None = None,
    sample_weight: ArrayLike | None = None,
    method: str | None = None,
    max_steps: int = 2000,
    max_units: int = 32,
    progress: bool | None = None,
) -> IsingFit:
    """The couplings and fields that make some rows likeliest, at β = 1.

    It maximises the rows' mean log-likelihood, or log pseudo-likelihood, less `l2 / 2 · Σ J²`.
    There `J` is a coupling between spins of ±1, whatever the data's values are.

    Args:
        data: Shaped `(rows, spins)`, with the values -1 and 1, or 0 and 1. It may be a frame.
        edges: The pairs of columns to couple, by their numbers, or a networkx graph. The default
            is all pairs.
        l2: The penalty. The default is 1 over the number of rows, which is a standard normal prior.
            It keeps couplings finite, and fades as the rows grow in number.
        sample_weight: A weight for each row. A whole number counts as that many copies of it.
        method: "exact" or "pseudolikelihood". The default is "exact" where a sum over all states
            takes milliseconds: for about two dozen spins, or on a narrow graph.
        max_steps: The most steps of the optimiser.
        max_units: As in `log_partition`. So is `progress`.

    Returns:
        An `IsingFit`, with the model, the method, and whether it converged.

    Examples:
        >>> from jrbm import ising
        >>> rows = [[1, 1], [-1, -1], [1, -1], [-1, 1]]
        >>> result = ising.fit(rows, sample_weight=[4000, 4000, 1000, 1000])
        >>> print(result.method, result.converged, result.model.couplings.round(2))
        exact True [0.69]
    """
    if method is not None:
        check_choice(method, "method", _METHODS)
    max_steps = check_count(max_steps, "max_steps")
    options = Options(max_units=max_units, mesh=None, progress=False)
    rows = read_rows(data, sample_weight)
    penalty = 1 / rows.count if l2 is None else _check_l2(l2)
    graph = read_graph(edges, rows)
    if method is None:
        is_quick = solvers.is_quick(graph.num_spins, graph.edges, max_units)
        method = "exact" if is_quick else "pseudolikelihood"

    problem = _Problem(rows, graph.edges, penalty)
    point = problem.independent_spins()
    score = Likelihood(rows, graph.edges, options) if method == "exact" else PseudoLikelihood(rows)
    with Progress("Fitting", _BAR_LENGTH, progress) as bar:
        point, converged = problem.maximise(score, point, max_steps, bar)
    return IsingFit(_as_model(problem.form_at(point), graph, rows.binary), method, converged)


def _check_l2(l2: float) -> float:
    value = concrete(inputs.as_floats(l2, "l2"))
    if value is None or value.ndim or value < 0:
        raise ValueError(f"l2 is {l2!r}, but must be one concrete number that is not negative.")
    return float(value)


class _Problem:
    """The fit in coordinates in which it is well conditioned.

    With `m` for the data's means, the log weight is `Σ J·(s - m)·(s' - m') + Σ b·s`. A *point*
    holds each `J` and then each `b`, times about the deviation of its term in the data. A constant
    column then has no part in any edge's term, and its couplings stay 0.
    """

    def __init__(self, rows: Rows, edges: np.ndarray, l2: float) -> None:
        self._edges = edges
        self._means = rows.means
        self._count = rows.count
        variances = 1 - np.square(rows.means)
        of_terms = np.append(variances[edges].prod(1), variances)
        self._penalties = np.repeat([l2, _FIELD_PENALTY_SHARE * l2], [len(edges), len(variances)])
        self._scales = np.sqrt(np.maximum(of_terms, _MIN_VARIANCE) + self._penalties)

    def independent_spins(self) -> np.ndarray:
        """Returns the point with no couplings and about the data's means."""
        largest = min(self._count / (self._count + 1), 1 - _TOLERANCE)
        biases = np.arctanh(np.clip(self._means, -largest, largest))
        return self._scales * np.pad(biases, (len(self._edges), 0))

    def form_at(self, point: np.ndarray) -> SpinForm:
        couplings, biases = np.split(point / self._scales, [len(self._edges)])
        pulls = SpinForm(couplings, np.zeros_like(biases), self._edges).local_fields(self._means)
        return SpinForm(couplings, biases - pulls, self._edges)

    def maximise(
        self,
        score: Callable[[SpinForm], Score],
        start: np.ndarray,
        max_steps: int,
        bar: Progress,
    ) -> tuple[np.ndarray, bool]:
        """Returns the best point that L-BFGS reaches, and whether it has converged."""
        from scipy.optimize import minimize

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._loss(score, point)
            size = np.clip(np.abs(gradient).max(), _TOLERANCE, 1)
            bar.reach(_BAR_LENGTH * math.log(size) / math.log(_TOLERANCE))
            return value, gradient

        limits = {"maxiter": max_steps, "maxfun": 2 * max_steps + 20, "maxcor": _REMEMBERED_STEPS}
        options = {"gtol": _TOLERANCE / 10, "ftol": 0, **limits}
        result = minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
        return result.x, bool(np.abs(result.jac).max() <= _TOLERANCE)

    def _loss(
        self, score: Callable[[SpinForm], Score], point: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Returns the penalty less the score, and its gradient in the point."""
        value, gradient = score(self.form_at(point))
        through_fields = (gradient.fields[self._edges] * self._means[self._edges[:, ::-1]]).sum(1)
        of_score = np.append(gradient.couplings - through_fields, gradient.fields)
        parameters = point / self._scales
        of_penalty = self._penalties * parameters
        return (of_penalty * parameters).sum() / 2 - value, (of_penalty - of_score) / self._scales


def _as_model(form: SpinForm, graph: Ising, binary: bool) -> Ising:
    if not binary:
        return graph.replace(couplings=form.couplings, fields=form.fields)
    # s = 2·x - 1.
    fields = 2 * (form.fields - form.sum_at_spins(form.couplings))
    return graph.replace(couplings=4 * form.couplings, fields=fields, binary=True)
