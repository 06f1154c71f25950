"""How probable is `v` under a model? For binary units, the answer is three formulas.

    F(v)     = -b·v - Σ_j softplus(c_j + (v·W)_j)                     `free_energy`
    log Z    = logsumexp over h of c·h + Σ_i softplus(b_i + (W·h)_i)    `log_partition`
    log p(v) = -F(v) - log Z                                          `log_marginal`

Each sums one layer out in closed form. For other kinds of unit, the layer's own normaliser stands
in for softplus. `model/energies.py` has the first formula, and `exact/direct.py` the second.
"""

from jax.sharding import Mesh

from jrbm.exact import marginal, remedies
from jrbm.exact.evidence import check_evidence, check_holes
from jrbm.exact.options import Options
from jrbm.exact.preparation import check_and_centre, prepare
from jrbm.exact.solver import choose_solver
from jrbm.model import precision
from jrbm.model.checks import check_params
from jrbm.model.rbm import RBM
from jrbm.runtime import checks
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.public import public_function


@public_function
def free_energy(
    params: RBM,
    v: ArrayLike,
    *,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The energy with `h` summed out: `F(v) = -b·v - Σ softplus(c + v·W)` for binary units.

    For any layers it is `F(v) = -base(v) - b·φ(v) - Σ normaliser(c + φ(v)·W)`.

    Args:
        params: The model, of any size.
        v: Visible states, shaped `(..., columns)`.
        observed: A mask, as in `log_marginal`. The columns where it is False are summed out too.
        max_units: As in `log_marginal`, for rows with holes. So are `mesh` and `progress`.

    Returns:
        One value for each state, shaped `(...)`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.free_energy(model, [1, 0]):.4f}")
        -1.6343
    """
    if observed is None:
        return marginal.free_energies(check_params(params), v)
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh)
    rows = check_evidence(model.params, options, v, observed, remedies.FREE_ENERGY)
    return -marginal.log_probabilities(model, rows, -model.offset, options)


@public_function
def log_partition(
    params: RBM,
    *,
    method: str = "auto",
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The exact `log Z = logsumexp over h of c·h + Σ softplus(b + W·h)`.

    The sum is over the states of whichever layer has fewer, or along the model's `connections` if
    that is quicker. Time grows with the number of states, and memory does not. The gradient is the
    mean features, and takes one more pass in bounded memory.

    Args:
        params: The model.
        method: `"auto"` takes the fastest kernel that the weights allow. `"direct"` is the plain
            `logsumexp` over states. Both are exact.
        max_units: A sum over more than `2**max_units` states, or along a wider graph, is refused.
        mesh: Devices to share the states among, on one host or many. All its axes are used.
        progress: Whether to show a bar. `None` shows one in a terminal or a notebook, once the
            call has run for two seconds. A traced call shows none.

    Returns:
        One number.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_partition(model):.4f}")
        3.6541
    """
    checks.check_choice(method, "method", ("auto", "direct"))
    options = Options(method=method, max_units=max_units, mesh=mesh, progress=progress)
    model = check_and_centre(params, mesh)
    solver = choose_solver(model, options, remedies.LOG_PARTITION)
    # Centring moved a constant out of the sum.
    log_z = model.offset + solver.log_z()
    return precision.check_log_z(model, log_z)


@public_function
def log_marginal(
    params: RBM,
    v: ArrayLike,
    *,
    log_z: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    given: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The exact `log p(v) = -F(v) - log Z`, or that of some columns, or of some given others.

    With Gaussian columns it is a log density, in the data's own units. A binary column may hold
    values between 0 and 1, but the result is a log probability only at 0 and 1.

    Args:
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        log_z: The model's log Z, if you have it. Then the model may have any size. Beware that a
            constant contributes no gradient: to train, leave it out, or compute it from `params`
            inside the function that you differentiate.
        observed: A boolean mask that broadcasts against `v`. Columns where it is False are summed
            out, whatever `v` holds there. Each row enumerates its holes or the hidden layer,
            whichever has fewer states, or else follows the model's `connections`. A traced mask
            cannot be counted, so then each row sums over as much as log Z does.
        given: A mask likewise. The result is then the log probability of the other known columns,
            given the known ones where it is True. That needs no log Z, so the model may have any
            size if the columns that are not given are few.
        max_units: As in `log_partition`, for log Z and for any row.
        mesh: Devices to share log Z and the rows with holes among. A batch that is already sharded
            needs none: each device sums its own rows.
        progress: As in `log_partition`.

    Returns:
        One value for each state, shaped `(...)`. An impossible state gives -inf.

    Examples:
        >>> import jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_marginal(model, [1, 0]):.4f}")
        -2.0198
        >>> print(f"{jrbm.log_marginal(model, [1, jnp.nan], observed=[True, False]):.4f}")
        -0.9294
        >>> print(f"{jrbm.log_marginal(model, [1, 0], given=[True, False]):.4f}")
        -1.0905
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh)
    remedy = remedies.log_marginal(observed, given)
    rows = check_evidence(model.params, options, v, observed, remedy)
    if given is not None:
        condition = marginal.check_given(v, rows, given, log_z)
        assert condition.mask is not None
        check_holes(model.params, options, condition.mask, remedy, "columns that are not given")
        return marginal.log_conditionals(model, rows, condition, options)
    if log_z is None:
        log_z = choose_solver(model, options, f"{remedy}, or pass log_z=").log_z()
    else:
        log_z = marginal.centred_log_z(model, log_z)
    return marginal.log_probabilities(model, rows, log_z, options)
