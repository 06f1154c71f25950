"""Elimination in NumPy, for concrete factors. It compiles nothing, and works in float64.

The pass forward runs the contractions, and gives log Z. A pass backward visits them in reverse,
to find marginals or to choose states. Plain weights are tried first, since they allow matrix
products, and logs are the fallback.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jrbm.exact.elimination import counting
from jrbm.exact.elimination.arithmetic import (
    Arithmetic,
    BestLogWeights,
    LogWeights,
    UnderflowError,
    Weights,
)
from jrbm.exact.elimination.choosers import Beam, Chooser, Sampler, trace_back
from jrbm.exact.elimination.plan import (
    UNIT,
    Contraction,
    Plan,
    count_entries,
    split_into_segments,
)
from jrbm.exact.elimination.tables import Operands, Table, line_up
from jrbm.runtime.arrays import Array
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import check_memory

# A contraction holds about so many tables of its result's size while it runs.
_WORKING_TABLES = 5


class _Record(NamedTuple):
    """A contraction that has been run, with its operands and the logs of its result's scales."""

    contraction: Contraction
    operands: Operands
    log_scales: np.ndarray


class _Passes:
    """The passes of one sum, for a batch of models.

    Attributes:
        factors: The scaled factors as the arithmetic takes them, shaped `(models, entries)`.
        log_z: For each model, the sum of the logs of all scales. That is log Z in the end.
    """

    def __init__(
        self,
        plan: Plan,
        log_factors: np.ndarray,
        contractions: Sequence[Contraction],
        arithmetic: Arithmetic,
        progress: bool | None,
    ) -> None:
        self.plan = plan
        self.contractions = contractions
        self.arithmetic = arithmetic
        self.progress = progress
        log_factors = log_factors.astype(np.float64)
        _, sources, targets = plan.absorption
        np.add.at(log_factors.T, targets, log_factors.T[sources])
        log_factors[:, sources] = 0
        peaks = np.maximum.reduceat(log_factors, plan.factor_starts, axis=1)
        peaks[peaks == -np.inf] = 0
        self.factors = arithmetic.from_logs(log_factors - peaks.repeat(plan.factor_sizes, axis=1))
        self.log_z = peaks.sum(1)
        self._unit = Table((), arithmetic.from_logs(np.zeros((len(log_factors), 1))))
        # The results that no contraction has used yet, by their numbers.
        self._waiting: dict[int, Table] = {}

    def forward(self) -> Iterator[_Record]:
        """Runs the contractions and yields each. It keeps no table longer than it must."""
        self._check_memory(num_kept=0)
        with self._bar(_work(self.contractions)) as bar:
            for contraction in self.contractions:
                record = self._run(contraction, bar)
                self.log_z += record.log_scales.ravel()
                yield record

    def backward(self) -> Iterator[_Record]:
        """Runs the contractions, and then yields them from the last to the first."""
        *early, last = split_into_segments(self.contractions)
        self._check_memory(num_kept=count_entries(last) + (len(early) << self.plan.width))
        with self._bar(3 * _work(self.contractions) - _work(last)) as bar:
            checkpoints = []
            for segment in early:
                checkpoints.append(dict(self._waiting))
                for contraction in segment:
                    self.log_z += self._run(contraction, bar).log_scales.ravel()
            records = [self._run(contraction, bar) for contraction in last]
            self.log_z += np.sum([record.log_scales for record in records], axis=0).ravel()

            while records:
                bar.advance(records[-1].contraction.work)
                yield records.pop()
                if early and not records:
                    self._waiting = checkpoints.pop()
                    records = [self._run(contraction, bar) for contraction in early.pop()]

    def _run(self, contraction: Contraction, bar: Progress) -> _Record:
        operands = line_up(
            self._take(contraction.large), self._take(contraction.small), contraction
        )
        values, log_scales = self.arithmetic.contract(operands.large.values, operands.small.values)
        if contraction.scope:
            self._waiting[contraction.result] = Table(operands.result_variables, values)
        bar.advance(contraction.work)
        return _Record(contraction, operands, log_scales)

    def _take(self, number: int) -> Table:
        if number == UNIT:
            return self._unit
        if number in self._waiting:
            return self._waiting.pop(number)
        return Table(self.plan.scopes[number], self.factors[:, self.plan.entries_of(number)])

    def _bar(self, total: int) -> Progress:
        return Progress(f"Width {self.plan.width}", total, self.progress)

    def _check_memory(self, num_kept: int) -> None:
        num_entries = num_kept + (_WORKING_TABLES << self.plan.width)
        check_memory(
            self.factors.itemsize * len(self.factors) * num_entries,
            f"The graph has a width of {self.plan.width}, so the sum",
            "Use a sparser graph, or estimate it with jrbm.anneal or jrbm.ising.anneal.",
        )


def _work(contractions: Sequence[Contraction]) -> int:
    return sum(contraction.work for contraction in contractions)


def log_z(plan: Plan, log_factors: np.ndarray, progress: bool | None) -> np.ndarray:
    """Returns log Z for each row of `log_factors`, which is shaped `(models, entries)`."""
    with contextlib.suppress(UnderflowError):
        return _log_z(_Passes(plan, log_factors, plan.merged_contractions, Weights(), progress))
    return _log_z(_Passes(plan, log_factors, plan.contractions, LogWeights(), progress))


def _log_z(passes: _Passes) -> np.ndarray:
    for _ in passes.forward():
        pass
    return passes.log_z


def marginals(
    plan: Plan, log_factors: np.ndarray, progress: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns log Z for each row of `log_factors`, and the probability of each of its entries."""
    with contextlib.suppress(UnderflowError):
        return _marginals(_Passes(plan, log_factors, plan.merged_contractions, Weights(), progress))
    return _marginals(_Passes(plan, log_factors, plan.contractions, LogWeights(), progress))


def _marginals(passes: _Passes) -> tuple[np.ndarray, np.ndarray]:
    """Reverse-mode differentiation of log Z. A table's adjoint is the gradient in its entries."""
    plan = passes.plan
    num_models = len(passes.factors)
    of_root = Table((), np.ones((num_models, 1)))
    of_results: dict[int, Table] = {}
    of_factors = np.zeros_like(passes.factors)

    def store(number: int, operand: Table, values: np.ndarray) -> None:
        adjoint = Table(operand.variables, values)
        if number >= len(plan.scopes):
            of_results[number] = adjoint
        elif number != UNIT:
            in_order = adjoint.in_order(plan.scopes[number])
            of_factors[:, plan.entries_of(number)] = in_order.reshape(num_models, -1)

    for contraction, operands, log_scales in passes.backward():
        adjoint = of_results.pop(contraction.result, of_root).in_order(operands.result_variables)
        of_large, of_small = passes.arithmetic.pull_back(
            operands.large.values,
            operands.small.values,
            log_scales,
            adjoint.reshape(operands.result_shape),
        )
        store(contraction.large, operands.large, of_large)
        store(contraction.small, operands.small, of_small)
    probabilities = passes.arithmetic.marginals(passes.factors, of_factors)
    _, sources, targets = plan.absorption
    np.add.at(probabilities.T, sources, probabilities.T[targets])
    return passes.log_z, probabilities


def draw(
    plan: Plan, log_factors: np.ndarray, sampler: Sampler, progress: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns log Z of one model, and the sampler's states, shaped `(variables, states)`."""
    with contextlib.suppress(UnderflowError):
        passes = _Passes(plan, log_factors[None], plan.contractions, Weights(), progress)
        _, states = _choose_states(passes, sampler)
        return passes.log_z[0], states
    passes = _Passes(plan, log_factors[None], plan.contractions, LogWeights(), progress)
    _, states = _choose_states(passes, sampler)
    return passes.log_z[0], states


def best_states(
    plan: Plan, log_factors: np.ndarray, k: int, progress: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `k` best log weights of one model, and their states as `(variables, k)`."""
    passes = _Passes(plan, log_factors[None], plan.contractions, BestLogWeights(), progress)
    beam, states = _choose_states(passes, Beam.empty(k, passes.log_z.dtype))
    return passes.log_z[0] - beam.losses, states


def _choose_states(passes: _Passes, chooser: Chooser) -> tuple[Chooser, np.ndarray]:
    """Lets a chooser fill in each variable. Returns it as it ends up, and its states."""
    plan = passes.plan
    slots = plan.slots
    in_use = np.zeros((max(slots) + 1, chooser.num_states), bool)
    states = np.zeros((plan.num_variables, chooser.num_states), bool)
    history = []

    for contraction, operands, _ in passes.backward():
        for variable in contraction.summed:
            known = in_use.take([slots[other] for other in operands.result_variables], 0)
            large, small = operands.entries_for(known)
            chooser, choice = chooser.choose(variable, passes.arithmetic.log_odds(large, small))
            states[variable] = choice.values
            if choice.parents is not None:
                in_use = in_use.take(choice.parents, 1)
                history.append((variable, choice))
            in_use[slots[variable]] = choice.values

    ancestors: Array = np.arange(chooser.num_states)
    for variable, choice in reversed(history):
        ancestors, states[variable] = trace_back(ancestors, choice)
    return chooser, states


def count_best(plan: Plan, log_factors: np.ndarray, tolerance: float, progress: bool | None) -> int:
    """Returns how many states have a log weight within `tolerance` of the best."""

    def steps() -> counting.Steps:
        passes = _Passes(plan, log_factors[None], plan.contractions, BestLogWeights(), progress)
        return ((record.contraction, record.operands) for record in passes.forward())

    count, largest_loss = counting.count_by_steps(steps(), tolerance)
    if largest_loss <= tolerance:
        return count
    return counting.count_by_losses(steps(), tolerance, plan.num_variables)
