"""Models on spins `s = 2v - 1`: bipartite ones, and Ising models on any graph."""

from typing import Any

import jax
import numpy as np

from jrbm.convert import check_binary
from jrbm.ising.labels import check_field_labels, labels_along, labels_of_matrix
from jrbm.layers.gaussian import Gaussian
from jrbm.model.checks import check_finite_biases, check_params
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete, to_host
from jrbm.runtime.checks import first_index, nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import cholesky, dot
from jrbm.runtime.public import public_function

# Of the largest coupling: how far rounding may take a matrix from symmetry.
_ASYMMETRY = 1e-5
# The least eigenvalue of the shifted couplings, as a share of the shift, and of the
# largest coefficient.
_MARGIN, _LEAST_MARGIN = 0.1, 0.01


@public_function
def from_spins(couplings: Any, visible_field: Any, hidden_field: Any) -> tuple[RBM, jax.Array]:
    """The model whose log weight on spins `s, t = ±1` is `s·couplings·t + the fields' terms`.

    `s` and `t` are two sets of spins. For a symmetric matrix over one set, use `from_ising`.

    Returns:
        The model on `v = (s + 1) / 2`, and the offset in `log Z_spins = log Z + offset`.

    Example:
        >>> import jrbm
        >>> import jax.numpy as jnp
        >>> params, offset = jrbm.from_spins([[0.0]], [0.0], [1.0])
        >>> print(f"{jrbm.log_partition(params) + offset:.4f} {jnp.log(4 * jnp.cosh(1)):.4f}")
        1.8201 1.8201
    """
    check_field_labels(visible_field, "visible_field", labels_along(couplings, 0))
    check_field_labels(hidden_field, "hidden_field", labels_along(couplings, 1))
    try:
        spins = check_finite_biases(
            check_params(RBM(couplings, visible_field, hidden_field)), "from_spins"
        )
    except ValueError as error:
        message = str(error).replace("weights", "couplings").replace("_bias", "_field")
        raise ValueError(message) from None
    rows, columns = spins.weights.sum(1), spins.weights.sum(0)
    params = RBM(
        4 * spins.weights, 2 * (spins.visible_bias - rows), 2 * (spins.hidden_bias - columns)
    )
    return params, rows.sum() - spins.visible_bias.sum() - spins.hidden_bias.sum()


@public_function
def to_spins(params: RBM) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The inverse of `from_spins`: `couplings`, `visible_field`, `hidden_field` and its offset.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.to_spins(model)[1])
        [0.    0.375]
    """
    params = check_binary(params, "to_spins")
    couplings = params.weights / 4
    rows, columns = couplings.sum(1), couplings.sum(0)
    visible_field, hidden_field = params.visible_bias / 2 + rows, params.hidden_bias / 2 + columns
    return (
        couplings,
        visible_field,
        hidden_field,
        rows.sum() - visible_field.sum() - hidden_field.sum(),
    )


def _check_couplings(couplings: np.ndarray) -> None:
    if not np.isfinite(couplings).all():
        raise ValueError(
            f"couplings{first_index(~np.isfinite(couplings))} is not finite. For a hard "
            "constraint, use a coupling of 15."
        )
    gaps = abs(couplings - couplings.T) > _ASYMMETRY * abs(couplings).max()
    diagonal = (
        "A diagonal adds only the constant trace(J) / 2, so set it to 0. In a QUBO it holds the "
        "linear terms, which belong in the fields."
    )
    if gaps.any() and not (np.tril(couplings, -1).any() and np.triu(couplings, 1).any()):
        raise ValueError(
            "couplings is triangular, but must be symmetric. If it lists each pair of spins once, "
            "pass J + J.T. To minimise a QUBO x·Q·x over x in {0, 1}, take S = -(Q + Q.T) / 4, and "
            "pass fields=S.sum(1), with S less its diagonal for the couplings."
        )
    if gaps.any():
        raise ValueError(
            f"couplings is not symmetric, at {first_index(gaps)}. Pass (J + J.T) / 2, which gives "
            "each state the same weight. For couplings between two sets of spins, use from_spins."
        )
    if np.diag(couplings).any():
        raise ValueError(f"couplings has a diagonal that is not 0. {diagonal}")


def _check_ising(couplings: ArrayLike, fields: ArrayLike | None) -> tuple[Array, Array]:
    """Both in the working dtype. Bad traced couplings give NaN for the fields."""
    if len(set(getattr(couplings, "shape", ()))) <= 1:
        check_field_labels(fields, "fields", labels_of_matrix(couplings))
    couplings = to_host(as_array(couplings, "couplings"))
    if couplings.ndim != 2 or not 0 < len(couplings) == couplings.shape[1]:
        raise ValueError(
            f"couplings has shape {couplings.shape}, but must be square, with a row for each spin. "
            "For two sets of spins use from_spins, and for a batch of models jax.vmap."
        )
    fields = (
        np.zeros(len(couplings), np.float32)
        if fields is None
        else to_host(as_array(fields, "fields"))
    )
    if fields.shape != couplings.shape[:1]:
        raise ValueError(
            f"fields has shape {fields.shape}, but needs one for each of {len(couplings)} spins."
        )
    is_wide = np.float64 in (couplings.dtype, fields.dtype)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)
    couplings, fields = couplings.astype(dtype), fields.astype(dtype)
    if (known := concrete(fields)) is not None and not np.isfinite(known).all():
        raise ValueError(
            f"fields{first_index(~np.isfinite(known))} is not finite. To fix a spin, give it 15."
        )
    if (known := concrete(couplings)) is not None:
        _check_couplings(known)
    return couplings, fields


@host_or_jit
def _dense(couplings: Array, fields: Array) -> tuple[RBM, Array]:
    """With `AᵀA = J + shift·I`, `s·J·s/2` is `|A·s|²/2 - shift·N/2`, as Gaussian units give."""
    count, fixed = len(fields), xp.stop_gradient(couplings)
    valid = (abs(fixed - fixed.T) <= _ASYMMETRY * abs(fixed).max()).all() & ~xp.diag(fixed).any()
    # Eigenvectors have no gradient where eigenvalues repeat, but Cholesky's factor has one.
    linalg: Any = np.linalg if xp.is_host(fixed) else jax.numpy.linalg
    scale = xp.maximum(abs(fixed).max(), abs(xp.stop_gradient(fields)).max())
    margin = _LEAST_MARGIN * xp.where(scale > 0, xp.minimum(scale, 1), 1)
    shift = margin - (1 + _MARGIN) * linalg.eigvalsh(fixed)[0]
    lower = cholesky((couplings + couplings.T) / 2 + shift * np.eye(count, dtype=fields.dtype))
    valid &= xp.isfinite(fields).all()
    lower, fields = nan_unless(valid, lower), nan_unless(valid, fields)
    zeros = np.zeros(count, fields.dtype)
    hidden = Gaussian(count, loc=zeros, log_scale=zeros)
    return RBM(
        2 * lower, 2 * fields, -lower.sum(0), hidden=hidden
    ), -shift * count / 2 - fields.sum()


def _log_sinh(x: np.ndarray) -> np.ndarray:
    return x + np.log(-np.expm1(-2 * x) / 2)


def _sparse(couplings: np.ndarray, fields: Array) -> tuple[RBM, Array]:
    """`exp(J·s·t)` is in proportion to `cosh(a·s + sign(J)·b·t)`, if `tanh a · tanh b = tanh |J|`.

    At its likelier state, that unit adds `sign(J)·b·s·t` to the log weight. So the likeliest joint
    state is a ground state if `b / |J|` is 1 on all edges.
    """
    first, second = np.nonzero(np.triu(couplings))
    count, edges = max(len(first), 1), np.arange(len(first))
    check_memory(24 * count * len(fields), f"A model with {count} edges", "Use fewer spins.")
    signs, sizes = np.sign(values := couplings[first, second].astype(float)), abs(values)
    excess = 8 * float(np.finfo(fields.dtype).eps)
    a, b = (_log_sinh((2 + excess) * sizes) - _log_sinh(excess * sizes)) / 2, (1 + excess) * sizes
    weights = np.zeros((len(fields), count))
    weights[first, edges], weights[second, edges] = 4 * a, 4 * b * signs
    constant = weights.sum() / 4 + (sizes - np.logaddexp(a + b, -a - b)).sum()
    constant -= (count - len(edges)) * np.log(2)  # With no edges, one unit stands alone.
    weights, pulls, bias, constant = (
        np.asarray(x, fields.dtype)
        for x in (weights, weights.sum(1) / 2, -weights.sum(0) / 2, constant)
    )
    return RBM(weights, 2 * fields - pulls, bias), constant - fields.sum()


@public_function
def from_ising(
    couplings: ArrayLike, fields: ArrayLike | None = None, *, sparse: bool = False
) -> tuple[RBM, jax.Array]:
    """The model whose visible layer is the spins, with log weight `s·couplings·s / 2 + fields·s`.

    Args:
        couplings: A symmetric matrix with a zero diagonal.
        fields: One for each spin, and 0 by default.
        sparse: By default the hidden units are Gaussian, and it works under `jit`, `vmap` and
            `grad`. With True the couplings must be concrete, and each edge gets a binary unit: pass
            `connections=params.weights != 0` to sum along the graph.

    Returns:
        The model on `v = (s + 1) / 2`, and the offset in `log Z_ising = log Z + offset`.

    Example:
        >>> import jrbm
        >>> params, offset = jrbm.from_ising([[0, -1, -1], [-1, 0, -1], [-1, -1, 0]])
        >>> print(f"{jrbm.log_partition(params) + offset:.4f}")
        2.7978
    """
    couplings, fields = _check_ising(couplings, fields)
    if not sparse:
        return _dense(couplings, fields)
    if (known := concrete(couplings)) is None:
        raise ValueError(
            "couplings is traced, but sparse=True needs its edges. Make the model outside jit and "
            "grad, or leave sparse out."
        )
    return _sparse(known, fields)


@public_function
def to_ising(params: RBM) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The inverse of `from_ising`, for binary visible and Gaussian hidden units.

    Returns:
        `couplings`, `fields`, and the offset in `log Z_ising = log Z + offset`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25], hidden=jrbm.Gaussian(2))
        >>> print(jrbm.to_ising(model)[0][0, 1])
        -1.375
    """
    params = check_finite_biases(check_params(params), "to_ising")
    if not (params.layer.layout.is_binary and params.hidden_layer.layout.is_linear):
        raise ValueError(
            f"Only binary visible and Gaussian hidden units make an Ising model, but these are "
            f"{params.layer} and {params.hidden_layer}. Use to_spins for a binary model, or "
            "couplings for the nearest pairwise one."
        )
    halves = params.weights / 2
    middle, pairs = params.hidden_bias + halves.sum(0), dot(halves, halves.T)
    couplings = (pairs + pairs.T) / 2 * (1 - np.eye(len(pairs), dtype=pairs.dtype))
    constant = params.visible_bias.sum() + xp.square(middle).sum() + xp.square(halves).sum()
    return couplings, params.visible_bias / 2 + dot(halves, middle), -constant / 2
