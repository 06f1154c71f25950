"""Models on spins `s = 2v - 1` as RBMs, for estimates and training, and the way back."""

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.convert import check_binary
from jrbm.ising import inputs, mappings
from jrbm.ising.labels import check_field_labels, labels_along
from jrbm.ising.model import Ising, check_ising
from jrbm.ising.weights import LogWeight, at_temperature
from jrbm.layers.gaussian import Gaussian
from jrbm.model.checks import check_finite_biases, check_params
from jrbm.model.rbm import RBM
from jrbm.runtime import meshes, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import cholesky, dot
from jrbm.runtime.public import public_function

# The couplings are shifted until their least eigenvalue is this share of the shift that makes it 0.
_MARGIN = 0.1
# In case that is 0, it is also raised by this share of the largest coefficient, or of 1 if less.
_LEAST_MARGIN = 0.01


@public_function
def from_spins(
    couplings: ArrayLike, visible_field: ArrayLike, hidden_field: ArrayLike
) -> tuple[RBM, Array]:
    """The RBM whose log weight on two sets of spins `s, t = ±1` is `s·couplings·t` plus the fields.

    For a symmetric matrix over one set of spins, use `from_ising`.

    Args:
        couplings: Shaped `(visible, hidden)`.
        visible_field: One for each of `s`, or a dictionary by their numbers or a frame's labels.
        hidden_field: The same for `t`.

    Returns:
        The model on `v = (s + 1) / 2`, and the offset in `log Z_spins = log Z + offset`.

    Examples:
        >>> import jrbm
        >>> import jax.numpy as jnp
        >>> params, offset = jrbm.from_spins([[0.0]], [0.0], [1.0])
        >>> print(f"{jrbm.log_partition(params) + offset:.4f} {jnp.log(4 * jnp.cosh(1)):.4f}")
        1.8201 1.8201
    """
    inputs.check_no_mappings(couplings, "couplings")
    visible_field = _fields_along(couplings, 0, visible_field, "visible_field")
    hidden_field = _fields_along(couplings, 1, hidden_field, "hidden_field")
    try:
        spins = check_params(RBM(couplings, visible_field, hidden_field))
        spins = check_finite_biases(spins, "from_spins")
    except ValueError as error:
        # The checks are an RBM's, so their messages are given this function's names.
        message = str(error).replace("weights", "couplings").replace("_bias", "_field")
        raise ValueError(message) from None
    row_sums = spins.weights.sum(1)
    column_sums = spins.weights.sum(0)
    params = RBM(
        weights=4 * spins.weights,
        visible_bias=2 * (spins.visible_bias - row_sums),
        hidden_bias=2 * (spins.hidden_bias - column_sums),
    )
    return params, row_sums.sum() - spins.visible_bias.sum() - spins.hidden_bias.sum()


def _fields_along(couplings: ArrayLike, axis: int, fields: ArrayLike, name: str) -> ArrayLike:
    """Returns the fields of the spins along one axis of `couplings`, in their order."""
    labels = labels_along(couplings, axis)
    if not inputs.is_mapping(fields):
        inputs.check_no_mappings(fields, name)
        check_field_labels(fields, name, labels)
        return fields
    shape = as_array(couplings, "couplings").shape
    if len(shape) != 2:
        raise ValueError(f"couplings has shape {shape}, but must be shaped (visible, hidden).")
    return mappings.read_fields(fields, labels or range(shape[axis]), name)


@public_function
def to_spins(params: RBM) -> tuple[Array, Array, Array, Array]:
    """The inverse of `from_spins`: `couplings`, `visible_field`, `hidden_field` and its offset.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.to_spins(model)[1])
        [0.    0.375]
    """
    params = check_binary(params, "to_spins")
    couplings = params.weights / 4
    visible_field = params.visible_bias / 2 + couplings.sum(1)
    hidden_field = params.hidden_bias / 2 + couplings.sum(0)
    offset = couplings.sum() - visible_field.sum() - hidden_field.sum()
    return couplings, visible_field, hidden_field, xp.asarray(offset)


@public_function
def from_ising(
    couplings: Ising | ArrayLike, fields: ArrayLike | None = None, *, beta: ArrayLike = 1.0
) -> tuple[RBM, Array]:
    """The RBM whose visible layer has an Ising model's distribution, with Gaussian hidden units.

    Its Gibbs chains freeze. For answers about the Ising model, at any size, use `jrbm.ising`.

    Args:
        couplings: A `jrbm.ising.Ising`, or else the couplings to make one from. For a symmetric
            matrix, the log weight is `β·(s·couplings·s / 2 + fields·s)`.
        fields: Beside couplings, the fields as `jrbm.ising.Ising` takes them. The default is 0.
        beta: The inverse temperature.

    Returns:
        The model, and the offset in `log Z_ising = log Z + offset`. A visible unit is 1 where its
        spin is 1.

    Examples:
        >>> import jrbm
        >>> params, offset = jrbm.from_ising([[0, -1, -1], [-1, 0, -1], [-1, -1, 0]])
        >>> print(f"{jrbm.log_partition(params) + offset:.4f}")
        2.7978
    """
    if not isinstance(couplings, Ising):
        # A diagonal must be 0, but the log weight still has a slope in it.
        is_traced_matrix = isinstance(couplings, jax.core.Tracer) and couplings.ndim == 2
        offset = -jnp.trace(meshes.replicated(couplings)) / 2 if is_traced_matrix else 0
        model = Ising(couplings, fields, offset=offset)
    elif fields is None:
        model = check_ising(couplings)
    else:
        raise ValueError("An Ising model holds its fields. Use model.replace(fields=fields).")
    size = model.num_spins
    check_memory(48 * size**2, f"An RBM of {size}×{size} weights", "Use fewer spins.")
    log_weight, constant = at_temperature(model, beta)
    _check_range(log_weight)
    return _with_gaussian_units(log_weight, constant)


def _check_range(log_weight: LogWeight) -> None:
    """Raises if the working dtype would turn a concrete model's coefficients into 0 or infinity."""
    if not xp.is_host(log_weight):
        return
    largest = xp.abs(log_weight.coefficients).max()
    info = np.finfo(log_weight.result_dtype)
    if largest > 0 and not float(info.tiny / info.eps) < largest < float(info.max * info.eps):
        raise ValueError(
            f"The largest coefficient is {largest:.3g}, which is out of range for {info.dtype}. "
            "Use jrbm.ising, whose ground states are right at any scale."
        )


@host_or_jit
def _with_gaussian_units(log_weight: LogWeight, constant: Array) -> tuple[RBM, Array]:
    """The Hubbard-Stratonovich transformation.

    With `L·Lᵀ = J + shift·I`, `s·J·s / 2` is `|Lᵀ·s|² / 2 - shift·N / 2`. Gaussian units with the
    input `Lᵀ·s` give the first term.
    """
    couplings = log_weight.matrix()
    fields = log_weight.fields
    constant = constant - log_weight.left_out
    if log_weight.values == (0, 1):
        constant = constant + couplings.sum() / 8 + fields.sum() / 2
        fields = fields / 2 + couplings.sum(1) / 4
        couplings = couplings / 4

    size = len(fields)
    shift = _shift_to_positive(xp.stop_gradient(couplings), xp.stop_gradient(fields))
    # Eigenvectors have no gradient where eigenvalues repeat, but Cholesky's factor has one.
    lower = cholesky(couplings + shift * np.eye(size, dtype=fields.dtype))
    lower = nan_unless(xp.isfinite(fields).all(), lower)
    zeros = np.zeros(size, fields.dtype)
    params = RBM(
        2 * lower, 2 * fields, -lower.sum(0), hidden=Gaussian(size, loc=zeros, log_scale=zeros)
    )
    offset = constant - shift * size / 2 - fields.sum()
    return jax.tree.map(lambda leaf: leaf.astype(log_weight.result_dtype), (params, offset))


def _shift_to_positive(couplings: Array, fields: Array) -> Array:
    """Returns what to add to the diagonal for a positive definite matrix, on the model's scale."""
    if isinstance(couplings, np.ndarray):
        least_eigenvalue = np.linalg.eigvalsh(couplings)[0]
    else:
        least_eigenvalue = jnp.linalg.eigvalsh(couplings)[0]
    largest = xp.maximum(xp.abs(couplings).max(), xp.abs(fields).max())
    scale = xp.where(largest > 0, xp.minimum(largest, 1), 1)
    return _LEAST_MARGIN * scale - (1 + _MARGIN) * least_eigenvalue


@public_function
def to_ising(params: RBM) -> tuple[Array, Array, Array]:
    """The inverse of `from_ising`, for binary visible and Gaussian hidden units.

    Returns:
        A matrix of `couplings`, the `fields`, and the offset in `log Z_ising = log Z + offset`.
        `jrbm.ising.Ising(couplings, fields)` is the model.

    Examples:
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
    # The hidden input is `centre + s·halves`, and integrating a unit out leaves half its square.
    halves = params.weights / 2
    centre = params.hidden_bias + halves.sum(0)
    products = dot(halves, halves.T)
    off_diagonal = 1 - np.eye(len(products), dtype=products.dtype)
    couplings = (products + products.T) / 2 * off_diagonal
    fields = params.visible_bias / 2 + dot(halves, centre)
    constant = params.visible_bias.sum() + xp.square(centre).sum() + xp.square(halves).sum()
    return couplings, fields, -constant / 2
