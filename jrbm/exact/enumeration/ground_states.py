"""The best states of a concrete quadratic form, right to float64's rounding.

The search narrows in three stages, each of which passes on only what could hold a good state.

1. The quadratic kernel bounds each row of each tile, in float32 and on any device.
2. For a row whose bound is good enough, the same kernel bounds each entry, in float64 and NumPy.
3. For an entry whose bound is good enough, every state is scored.

Each bound is raised by the most that rounding could have taken from it. The caller scales the form
so that its largest coefficient is near 1.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.exact.enumeration.kernels import quadratic
from jrbm.exact.enumeration.kernels.quadratic import QuadraticForm, QuadraticPlan
from jrbm.exact.enumeration.loop import for_each_platform, over_tiles, plan_sum
from jrbm.exact.enumeration.tiles import Tiling
from jrbm.exact.options import Options
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.loops import Progress

# The exponents of float64 reach 8 times as far as those of float32, so its bounds can be sharper.
_FLOAT64_SHARPNESS = 8
# So many scores stay in the cache.
_STATES_AT_ONCE = 2**16


class _Entries(NamedTuple):
    """Some entries of one row of the first stage, with all their states scored.

    Attributes:
        row: The row's number among those of all tiles.
        places: Each entry's place in that row.
        scores: The sharpened log weights, shaped `(entries, middle states)`.
    """

    row: np.int32
    places: np.ndarray
    scores: np.ndarray


class _Search:
    """Finds all states whose score may reach a floor, which the caller raises as it goes.

    Attributes:
        scale: The power of 2 that turns a log weight into a score.
        floor: States that score less are of no interest.
        plan: The plan of the second stage, whose tiles are the rows of the first.
    """

    def __init__(self, form: QuadraticForm, options: Options) -> None:
        # The search is over before any `jit` around it has finished tracing.
        with jax.core.eval_context():
            scale, tiling, bounds = _bound_rows(form, options)
        self.scale = _FLOAT64_SHARPNESS * scale
        self.floor = -np.inf
        sharpened = _times(form, self.scale)
        low = math.ceil(tiling.low / 2)
        finer = Tiling(tiling.sizes, low, tiling.low - low, tiling.limits, tiling.middle)
        self.plan = quadratic.plan_with_tiling(sharpened, finer)
        self._bounds = _FLOAT64_SHARPNESS * bounds
        self._slack = _rounding(sharpened, np.float64)
        self._progress = options.progress

    def entries(self) -> Iterator[_Entries]:
        """Yields each entry that may reach the floor, from the most promising down."""
        log_q_by_column = np.ascontiguousarray(self.plan.log_q.T)
        batch_size = max(1, _STATES_AT_ONCE >> self.plan.tiling.middle)
        with Progress("Rows", len(self._bounds), self._progress) as bar:
            for row in np.argsort(-self._bounds).astype(np.int32):
                if self._bounds[row] < self.floor:
                    break
                factors = self.plan.factors(row)
                log_r = np.asarray(factors.log_r).ravel()
                log_sums = np.log(factors.product + factors.most_lost).ravel()
                bounds = log_r + np.minimum(log_sums, 0) + self._slack
                order = np.argsort(-bounds)
                for start in range(0, len(order), batch_size):
                    places = order[start : start + batch_size]
                    places = places[bounds[places] >= self.floor]
                    if len(places) == 0:
                        break
                    highs, lows = np.divmod(places, len(log_q_by_column))
                    scores = log_q_by_column[lows]
                    scores += factors.log_p[highs]
                    scores += log_r[places, None]
                    yield _Entries(row, places, scores)
                bar.advance(1)
            bar.reach(len(self._bounds))


def best_states(form: QuadraticForm, options: Options, k: int) -> np.ndarray:
    """Returns the `k` best states of a float64 form, best first, shaped `(k, units)`."""
    search = _Search(form, options)
    tiling = search.plan.tiling
    best_scores = np.zeros(0)
    # A state is known by its row, its entry's place and its middle state.
    addresses = np.zeros((0, 3), np.int64)
    for entries in search.entries():
        if entries.scores.max() <= search.floor:
            continue
        indices, middles = np.nonzero(entries.scores > search.floor)
        new = np.column_stack(
            [np.full_like(indices, entries.row), entries.places[indices], middles]
        )
        best_scores = np.append(best_scores, entries.scores[indices, middles])
        addresses = np.vstack([addresses, new])
        if len(best_scores) >= k:
            kept = np.argpartition(-best_scores, k - 1)[:k]
            best_scores = best_scores[kept]
            addresses = addresses[kept]
            search.floor = best_scores.min()

    rows, places, middles = addresses[np.argsort(-best_scores)].T
    outer = tiling.states_at(rows, places, search.plan.dtype)
    return np.hstack([outer, search.plan.middle_states[middles]])


def count_best(form: QuadraticForm, options: Options, tolerance: float) -> int:
    """Returns how many states of a float64 form lie within `tolerance` of the best log weight."""
    search = _Search(form, options)
    for entries in search.entries():
        search.floor = max(search.floor, entries.scores.max())
    search.floor -= search.scale * tolerance
    return sum(int((entries.scores >= search.floor).sum()) for entries in search.entries())


@for_each_platform
def _bound_rows(form: QuadraticForm, options: Options) -> tuple[float, Tiling, np.ndarray]:
    """The first stage. Returns a scale for the form, the tiling, and each row's scaled bound."""
    assert options.limits is not None
    num_devices = 1 if options.mesh is None else options.mesh.size
    tiling = quadratic.choose_tiling(len(form.fields), options.limits, num_devices)
    # A power of 2 changes none of the coefficients' digits.
    scale = _power_of_two_below(quadratic.sharpness(form, tiling))

    sharpened = _times(form, scale)
    plan = plan_sum(jax.tree.map(np.float32, sharpened), options)
    unknown: Array = np.full((tiling.num_tiles, 2**tiling.high), -np.inf, np.float32)
    bounds = over_tiles(Partial(_bound_tile, plan), unknown, _merge_bounds, plan, options)
    return scale, tiling, np.asarray(bounds, np.float64).ravel() + _rounding(sharpened, np.float32)


def _bound_tile(plan: QuadraticPlan, tile: Array, bounds: Array) -> Array:
    return xp.put(bounds, tile, plan.factors(tile).row_bounds())


@host_or_jit
def _merge_bounds(of_each_device: Array) -> Array:
    return of_each_device.max(0)


def _times(form: QuadraticForm, factor: float) -> QuadraticForm:
    return QuadraticForm(factor * form.couplings, factor * form.fields)


def _power_of_two_below(value: Array | float) -> float:
    return 2.0 ** math.floor(math.log2(value))


def _rounding(form: QuadraticForm, dtype: type[np.floating]) -> float:
    """Returns a bound on the rounding error of a log weight, or of the log of a sum of weights."""
    num_units = len(form.fields)
    # The last term covers the error of a sum over the middle states, and of its log.
    magnitude = np.abs(form.couplings).sum() + np.abs(form.fields).sum() + 2**14
    return float(num_units * np.finfo(dtype).eps * magnitude)
