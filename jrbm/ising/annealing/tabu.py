"""Tabu search (Glover 1989), which finishes what annealing leaves. It works in NumPy's float64.

At each step a walker makes the best flip, even if that loses, and may not undo it for a while. So
it crosses the barriers of a penalty QUBO at any height, and tells apart costs that are far smaller
than the penalties. Chains cannot: they freeze while the costs still count for nothing.
"""

from typing import NamedTuple

import numpy as np

from jrbm.ising.sweeps.form import SpinForm

# A flipped spin is barred for a random number of steps, up to this and to this share of the spins.
_MAX_TENURE = 20
_MAX_BARRED_SHARE = 0.4
# Walks go on while this share of them improves, by more than this share of their log weight.
_MIN_IMPROVING_SHARE = 0.1
_ROUNDING = 1e-14
# The Python around one step takes as long as this much work.
_STEP_OVERHEAD = 4e4


class Walks(NamedTuple):
    """Where some walkers went.

    Attributes:
        starts: Their first states, shaped `(walkers, spins)`.
        flips: The spin that each flipped at each step, shaped `(steps, walkers)`.
        log_weights: That of each walker before the first step, and after every step.
    """

    starts: np.ndarray
    flips: np.ndarray
    log_weights: np.ndarray

    def best_of_each(self) -> np.ndarray:
        """Returns the best state that each walker visited."""
        return self._states_at(self.log_weights.argmax(0), np.arange(len(self.starts)))

    def best_distinct(self, count: int) -> np.ndarray:
        """Returns up to so many of the best states that any walker visited, each once."""
        changes = hash_words(self.starts.shape[1])[self.flips]
        hashes = np.bitwise_xor.accumulate(np.vstack([hashes_of(self.starts), changes]))
        _, visits = np.unique(hashes, return_index=True)
        best = visits[np.argsort(-self.log_weights.ravel()[visits], stable=True)[:count]]
        return self._states_at(*np.divmod(best, len(self.starts)))

    def _states_at(self, steps: np.ndarray, walkers: np.ndarray) -> np.ndarray:
        states = self.starts[walkers]
        for state, step, walker in zip(states, steps, walkers, strict=True):
            num_flips = np.bincount(self.flips[:step, walker], minlength=len(state))
            state[num_flips % 2 == 1] *= -1
        return states


def hash_words(num_spins: int) -> np.ndarray:
    """Returns a word for each spin. A state's hash is the XOR of those of the spins that are up."""
    return np.random.default_rng(0).integers(2**63, size=num_spins)


def hashes_of(states: np.ndarray) -> np.ndarray:
    words = np.broadcast_to(hash_words(states.shape[1]), states.shape)
    return np.bitwise_xor.reduce(words, axis=1, where=states > 0)


def flip_losses(form: SpinForm, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each state's log weight, and what a flip of each spin would take from that."""
    pulls = np.ascontiguousarray((form.sparse_matrix @ states.T.astype(np.float64)).T)
    log_weights = (states * (pulls / 2 + form.fields)).sum(1)
    return log_weights, 2 * states * (pulls + form.fields)


def walk(
    rng: np.random.Generator, form: SpinForm, starts: np.ndarray, min_steps: int, max_steps: int
) -> Walks:
    """Takes a walker from each row of `starts`, which are int8.

    After `min_steps`, the walks double in length for as long as that pays.
    """
    matrix = form.sparse_matrix
    degrees = np.diff(matrix.indptr)
    states = starts.copy()
    log_weight, losses = flip_losses(form, states)
    walkers = np.arange(len(states))
    free_from = np.zeros(states.shape, np.int32)
    max_tenure = min(_MAX_TENURE, int(_MAX_BARRED_SHARE * form.num_spins))
    flips = []
    log_weights = [log_weight]
    next_check = min_steps

    for step in range(max_steps):
        if step == next_check:
            if not _are_improving(np.array(log_weights)):
                break
            next_check *= 2
        chosen = np.where(free_from <= step, losses, np.inf).argmin(1)
        flips.append(chosen)
        log_weights.append(log_weights[-1] - losses[walkers, chosen])
        tenures = rng.integers(min(2, max_tenure), max_tenure + 1, len(states))
        free_from[walkers, chosen] = step + 1 + tenures
        states[walkers, chosen] *= -1
        losses[walkers, chosen] *= -1

        # The edges of all the flipped spins, one walker's after another's.
        counts = degrees[chosen]
        shifts = matrix.indptr[chosen] - (np.cumsum(counts) - counts)
        entries = np.arange(counts.sum()) + shifts.repeat(counts)
        cells = (walkers * form.num_spins).repeat(counts) + matrix.indices[entries]
        products = states[walkers, chosen].repeat(counts) * states.ravel()[cells]
        losses.ravel()[cells] += 4 * matrix.data[entries] * products
    return Walks(starts, np.array(flips, int).reshape(-1, len(states)), np.array(log_weights))


def _are_improving(log_weights: np.ndarray) -> bool:
    """Whether enough walkers found a better state in the later half of their walks."""
    earlier, later = np.array_split(log_weights, 2)
    rounding = _ROUNDING * np.abs(log_weights[0])
    return bool((later.max(0) > earlier.max(0) + rounding).mean() >= _MIN_IMPROVING_SHARE)


def count_steps(form: SpinForm, num_walkers: int, work: float) -> int:
    """Returns the steps that some work pays for, in the units of `chains.work_of_sweep`."""
    mean_degree = 2 * len(form.edges) / form.num_spins
    return int(work / (num_walkers * (3 * form.num_spins + 16 * mean_degree) + _STEP_OVERHEAD))
