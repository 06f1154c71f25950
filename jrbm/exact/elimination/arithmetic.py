"""One contraction in NumPy, on weights or on their logs.

Both operands come with four axes, and the result has four too:

    large[model, shared, summed, own]    small[model, shared, summed, own]
    result[model, shared, own of small, own of large]

`shared` runs over the variables that both operands have and the result keeps. Every table is scaled
to a largest weight of 1 for each model, and what was taken out is returned as a log.
"""

from typing import TypeAlias

import numpy as np

# A product above this has lost nothing to underflow that float64 could show.
_LEAST_WEIGHT = 1e-280
# It stands for log 0. It is finite, so that sums and differences of it are never NaN.
_LOG_OF_ZERO = -1e250


class UnderflowError(ArithmeticError):
    """Some weights are too far apart for float64, so the sum must be taken in logs."""


class Weights:
    """Sums of weights, by matrix products. It raises `UnderflowError` rather than lose a term."""

    def from_logs(self, log_weights: np.ndarray) -> np.ndarray:
        if not ((log_weights > np.log(_LEAST_WEIGHT)) | (log_weights == -np.inf)).all():
            raise UnderflowError
        return np.exp(log_weights)

    def contract(self, large: np.ndarray, small: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scaled result, and the log of each model's scale."""
        result = _product(small.swapaxes(2, 3), large)
        peaks = result.max((1, 2, 3), keepdims=True)
        # A weight of 0 may be a forbidden state, which only the operands can tell from underflow.
        if result.min() < _LEAST_WEIGHT:
            least_product = _least_positive(large) * _least_positive(small)
            if least_product < _LEAST_WEIGHT or not peaks.all():
                raise UnderflowError
        result *= 1 / peaks
        return result, np.log(peaks)

    def pull_back(
        self, large: np.ndarray, small: np.ndarray, log_scales: np.ndarray, adjoint: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turns the gradient of log Z in a contraction's result into that in each operand."""
        factors = np.exp(-log_scales)
        of_large = _product(small * factors, adjoint)
        of_small = _product(large, adjoint.swapaxes(2, 3)) * factors
        return of_large, of_small

    def marginals(self, factors: np.ndarray, adjoints: np.ndarray) -> np.ndarray:
        marginals = factors * adjoints
        # The gradient in a weight of 0 has no bound, and may have overflowed.
        if not np.isfinite(marginals).all():
            raise UnderflowError
        return marginals

    def log_odds(self, large: np.ndarray, small: np.ndarray) -> np.ndarray:
        """Returns the log odds of a variable, from both operands' entries as `(states, 2)`."""
        log_weights = np.log(large * small)
        return log_weights[:, 1] - log_weights[:, 0]


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    # Over an axis of length 1, a matrix product is much slower than a plain one.
    return left * right if left.shape[-1] == 1 else left @ right


def _least_positive(weights: np.ndarray) -> float:
    return weights.min(where=weights > 0, initial=1)


class LogWeights:
    """Sums of weights that are held as logs. A contraction may sum out one variable at most."""

    def from_logs(self, log_weights: np.ndarray) -> np.ndarray:
        return np.where(log_weights == -np.inf, _LOG_OF_ZERO, log_weights)

    def add(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns `logaddexp`, sooner than NumPy's. It overwrites both arguments."""
        larger = np.maximum(first, second)
        gap = np.minimum(first, second, out=first)
        gap -= larger
        # Past this gap the smaller term is below rounding, and `exp` is slow where it underflows.
        ratio = np.exp(np.maximum(gap, -40, out=gap), out=gap)
        ratio += 1
        larger += np.log(ratio, out=ratio)
        return larger

    def contract(self, large: np.ndarray, small: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result = log_terms(large, small, 0)
        if large.shape[2] == 2:
            result = self.add(result, log_terms(large, small, 1))
        peaks = result.max((1, 2, 3), keepdims=True)
        result -= peaks
        return result, peaks

    def pull_back(
        self, large: np.ndarray, small: np.ndarray, log_scales: np.ndarray, adjoint: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As for `Weights`. The gradient in a table of logs is the marginal over its variables."""
        joints = [adjoint]
        if large.shape[2] == 2:
            log_odds = log_terms(large, small, 1) - log_terms(large, small, 0)
            odds = np.exp(log_odds.clip(-600, 600, out=log_odds), out=log_odds)
            at_zero = adjoint / (1 + odds)
            joints = [at_zero, at_zero * odds]
        of_large = np.stack([joint.sum(2) for joint in joints], axis=2)
        of_small = np.stack([joint.sum(3) for joint in joints], axis=2)
        return of_large, of_small

    def marginals(self, factors: np.ndarray, adjoints: np.ndarray) -> np.ndarray:
        return adjoints

    def log_odds(self, large: np.ndarray, small: np.ndarray) -> np.ndarray:
        log_weights = large + small
        return log_weights[:, 1] - log_weights[:, 0]


class BestLogWeights(LogWeights):
    """The same with a maximum in place of each sum, which finds the best states."""

    def add(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.maximum(first, second, out=first)


def log_terms(large: np.ndarray, small: np.ndarray, value: int) -> np.ndarray:
    """Returns the log product of two operands, where the summed variable has that `value`."""
    return large[:, :, value, None, :] + small[:, :, value, :, None]


Arithmetic: TypeAlias = Weights | LogWeights
