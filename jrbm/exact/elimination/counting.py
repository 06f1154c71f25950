"""How many states lie within a tolerance of the best log weight, from the tables of a best sum.

A state's *loss* is how far its log weight lies below the best. It is the sum of its losses at each
step: how far its value of the summed variable lies below the better value. No step of a state that
counts can lose more than the tolerance, but steps that each lose less may add up to more.

`count_by_steps` is quick, and tells whether they do. Only then is `count_by_losses` needed.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from jrbm.exact.elimination.arithmetic import log_terms
from jrbm.exact.elimination.plan import Contraction
from jrbm.exact.elimination.tables import Operands, Table
from jrbm.runtime.machine import check_memory

# The contractions of a sum in running order, each with its tables of best log weights.
Steps: TypeAlias = Iterable[tuple[Contraction, Operands]]

# Losses that differ by less than the tolerance over this are merged, which bounds their number.
# A long sum takes more bins, so that all its merges together move a loss by less than rounding can.
_MIN_BINS = 2**16
_BINS_PER_VARIABLE = 16
# What one row of a tally takes while two tallies are joined.
_BYTES_PER_ROW = 128


def count_by_steps(steps: Steps, tolerance: float) -> tuple[int, float]:
    """Returns how many states lose at most `tolerance` at every step, and their largest whole loss.

    Beside each table goes one that counts the ways to reach each entry. Once a way has lost
    anything, another holds the largest loss among each entry's ways.
    """
    counts: dict[int, Table] = {}
    losses: dict[int, Table] = {}
    one_way = Table((), np.ones((1, 1), np.int64))
    no_loss = Table((), np.zeros((1, 1)))
    total = 1
    largest_loss = 0.0

    for contraction, operands in steps:
        of_large, of_small = _in_safe_dtype(*_take_pair(counts, one_way, contraction, operands))
        ways = of_large[:, :, 0, None, :] * of_small[:, :, 0, :, None]
        has_loss = contraction.large in losses or contraction.small in losses
        if contraction.summed:
            gain = _gain_at_one(operands)
            ways_at_one = of_large[:, :, 1, None, :] * of_small[:, :, 1, :, None]
            keeps_zero = gain <= tolerance
            keeps_one = gain >= -tolerance
            # A product with a mask is several times quicker than `where`.
            ways *= keeps_zero
            ways += ways_at_one * keeps_one
            has_loss = has_loss or bool(gain[keeps_zero & keeps_one].any())

        if has_loss:
            earlier = _take_pair(losses, no_loss, contraction, operands)
            loss = log_terms(*earlier, 0)
            if contraction.summed:
                loss += np.maximum(gain, 0)
                loss *= keeps_zero
                at_one = log_terms(*earlier, 1)
                at_one -= np.minimum(gain, 0)
                at_one *= keeps_one
                np.maximum(loss, at_one, out=loss)
            losses[contraction.result] = Table(operands.result_variables, loss)

        if contraction.scope:
            counts[contraction.result] = Table(operands.result_variables, ways)
        else:
            total *= int(ways.item())
            largest_loss += losses.pop(contraction.result, no_loss).values.item()
    return total, largest_loss


def _take_pair(
    tables: dict[int, Table], default: Table, contraction: Contraction, operands: Operands
) -> tuple[np.ndarray, np.ndarray]:
    """Removes the tables that go with a contraction's operands, and shapes them as those."""
    large = _shaped_as(tables.pop(contraction.large, default), operands.large)
    small = _shaped_as(tables.pop(contraction.small, default), operands.small)
    return large, small


def _shaped_as(table: Table, operand: Table) -> np.ndarray:
    if not table.variables:
        return np.full(operand.values.shape, table.values.item())
    return table.in_order(operand.variables).reshape(operand.values.shape)


def _gain_at_one(operands: Operands) -> np.ndarray:
    """Returns how much better the summed variable's 1 is than its 0, for each entry of a result."""
    large = operands.large.values
    small = operands.small.values
    return log_terms(large, small, 1) - log_terms(large, small, 0)


def _in_safe_dtype(
    first: np.ndarray, second: np.ndarray, num_terms: int = 2
) -> tuple[np.ndarray, np.ndarray]:
    """Returns both counts, as Python integers if a sum of their products could overflow."""
    if num_terms * int(first.max()) * int(second.max()) > np.iinfo(np.int64).max:
        return first.astype(object), second.astype(object)
    return first, second


class _Tally(NamedTuple):
    """The ways to reach a table's entries, with a row for each entry and each loss on the way.

    Attributes:
        entries: The number of the entry, in rising order. Every entry has a row with no loss.
        losses: What was lost in the steps that made the table.
        counts: How many ways reach that entry with that loss.
    """

    entries: np.ndarray
    losses: np.ndarray
    counts: np.ndarray


_ONE_WAY = _Tally(np.zeros(1, np.int64), np.zeros(1), np.ones(1, np.int64))


def count_by_losses(steps: Steps, tolerance: float, num_variables: int) -> int:
    """Returns how many states lose at most `tolerance` in all, which must be positive."""
    bin_width = tolerance / max(_MIN_BINS, _BINS_PER_VARIABLE * num_variables)
    tallies: dict[int, _Tally] = {}
    # For each table that has a tally, the numbers of its own entries.
    numbers: dict[int, Table] = {}
    only_entry = Table((), np.zeros((1, 1), np.int64))
    total = _ONE_WAY

    for contraction, operands in steps:
        shape = operands.result_shape
        size = math.prod(shape)
        _check_rows(2 * size)
        # A term is one entry of the result, at one value of the summed variable.
        term_losses = np.zeros(size)
        if contraction.summed:
            gain = _gain_at_one(operands).ravel()
            term_losses = np.maximum(np.append(gain, -gain), 0)
        terms = np.flatnonzero(term_losses <= tolerance)
        tally = _Tally(terms, term_losses[terms], np.ones_like(terms))

        of_large, of_small = _take_pair(numbers, only_entry, contraction, operands)
        for table, entries in [
            (contraction.large, of_large.transpose(2, 0, 1, 3)[:, :, :, None, :]),
            (contraction.small, of_small.transpose(2, 0, 1, 3)[:, :, :, :, None]),
        ]:
            entry_of_term = np.broadcast_to(entries, (len(entries), *shape)).ravel()
            other = tallies.pop(table, _ONE_WAY)
            tally = _join(tally, other, entry_of_term[tally.entries], tolerance)
        tally = _merge(tally._replace(entries=tally.entries % size), bin_width)

        if contraction.scope:
            tallies[contraction.result] = tally
            numbers[contraction.result] = Table(operands.result_variables, np.arange(size)[None])
        else:
            total = _merge(_join(total, tally, total.entries, tolerance), bin_width)
    return sum(total.counts.tolist())


def _join(first: _Tally, second: _Tally, wanted: np.ndarray, tolerance: float) -> _Tally:
    """Pairs each row of `first` with all rows of `second` for the entry that it has in `wanted`."""
    starts = np.searchsorted(second.entries, wanted)
    lengths = np.searchsorted(second.entries, wanted, side="right") - starts
    num_pairs = int(lengths.sum())
    _check_rows(num_pairs)
    left = np.arange(len(wanted)).repeat(lengths)
    right = np.arange(num_pairs) + (starts - (np.cumsum(lengths) - lengths))[left]

    losses = first.losses[left] + second.losses[right]
    is_kept = losses <= tolerance
    left = left[is_kept]
    right = right[is_kept]
    of_first, of_second = _in_safe_dtype(first.counts, second.counts, num_terms=len(left))
    return _Tally(first.entries[left], losses[is_kept], of_first[left] * of_second[right])


def _merge(tally: _Tally, bin_width: float) -> _Tally:
    """Sorts the rows, and adds up those of one entry whose losses fall into one bin."""
    order = np.lexsort((tally.losses, tally.entries))
    entries = tally.entries[order]
    losses = tally.losses[order]
    bins = np.floor(losses / bin_width)
    is_first = np.append(True, (np.diff(entries) != 0) | (np.diff(bins) != 0))
    firsts = np.flatnonzero(is_first)
    return _Tally(entries[firsts], losses[firsts], np.add.reduceat(tally.counts[order], firsts))


def _check_rows(count: int) -> None:
    check_memory(
        _BYTES_PER_ROW * count,
        "Many energies differ by less than rounding, so counting them",
        "Make the largest coefficients smaller, or set those that they dwarf to 0.",
    )
