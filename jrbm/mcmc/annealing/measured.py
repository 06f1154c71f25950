"""Values with error bars and verdicts, and the rules that all error bars share."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, Scalar, concrete
from jrbm.runtime.compiling import host_or_jit, to_device

# With fewer, the spread of some chains says little about their mean.
MIN_EFFECTIVE_CHAINS = 12
# Few families of chains understate their own variance, by about this many over their number.
_SMALL_SAMPLE_EXCESS = 6
# Log weights are right to about so many of their dtype's epsilons, relative to their size.
_ROUNDING_EPSILONS = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Measured:
    """An estimate with its error bar and its verdict. One number prints as "3.1 ± 0.2 (reliable)".

    Attributes:
        value: The estimate: an array, or the pytree that a user's function returned.
        stderr: The standard error of each entry, shaped as `value`.
        reliable: False if a diagnostic failed. Then the error may be many times `stderr`. There is
            one verdict for each row of evidence, or else one in all.
        shared_stderr: The part of `stderr` that the entries may have in common, and that averaging
            does not shrink. None stands for all of it.
    """

    value: Any
    stderr: Any
    reliable: Scalar
    shared_stderr: Any = None

    def mean(self) -> "Measured":
        """The mean of all entries, which is reliable if they all are.

        Its error bar is that of the estimates, for these very entries. It leaves out how much a
        mean over other rows of data would differ.

        Examples:
            >>> import jrbm
            >>> import jax.numpy as jnp
            >>> rows = jrbm.Measured(jnp.array([1.0, 2.0]), jnp.array([0.1, 0.3]), True)
            >>> print(rows.mean())
            1.50 ± 0.20 (reliable)
        """
        return to_device(_mean(self))

    def __repr__(self) -> str:
        if all(is_one_number(field) for field in (self.value, self.stderr, self.reliable)):
            verdict = "reliable" if self.reliable else "UNRELIABLE"
            return f"{_with_error_bar(self.value, self.stderr)} ({verdict})"
        return f"Measured(value={self.value!r}, stderr={self.stderr!r}, reliable={self.reliable!r})"


@host_or_jit
def _mean(measured: Measured) -> Measured:
    def error_of_mean(stderr: Array, shared: Array) -> Array:
        own_variance = xp.maximum(xp.square(stderr) - xp.square(shared), 0)
        return xp.sqrt(xp.mean(own_variance) / xp.size(stderr) + xp.square(xp.mean(shared)))

    shared = measured.stderr if measured.shared_stderr is None else measured.shared_stderr
    return Measured(
        value=jax.tree.map(xp.mean, measured.value),
        stderr=jax.tree.map(error_of_mean, measured.stderr, shared),
        reliable=xp.all(measured.reliable),
    )


def small_sample_factor(num_effective: Array) -> Array:
    """Returns what a variance must be multiplied by, if it rests on so many independent chains."""
    return 1 + _SMALL_SAMPLE_EXCESS / num_effective


def rounding_error(log_weight: Array) -> Array:
    """Returns about how far rounding has moved a log weight."""
    return _ROUNDING_EPSILONS * np.finfo(log_weight.dtype).eps * (1 + xp.abs(log_weight))


def is_one_number(value: object) -> bool:
    """Says whether a field can be formatted. It may be traced, a batch, or JAX's placeholder."""
    if isinstance(value, jax.Array):
        return value.ndim == 0 and concrete(value) is not None
    return isinstance(value, np.ndarray | np.generic | float | int) and np.ndim(value) == 0


def _with_error_bar(value: Array, stderr: Array) -> str:
    """Writes the error to two significant digits, and the value to as many decimals."""
    error = float(np.abs(stderr))
    if not 0 < error < math.inf:
        return f"{value:g} ± {error:g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"
