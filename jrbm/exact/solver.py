"""The choice of a solver for a model, and the refusal of a sum that is too large.

| Solver | Method | For |
|---|---|---|
| `DirectSolver` | the formula as written | a sum small enough to hold at once |
| `EnumerationSolver` | the same sum, tile by tile on fast kernels | any model with a small layer |
| `EliminationSolver` | one unit at a time, along the connections | a large, sparse model |
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jrbm.exact import direct, sparse
from jrbm.exact.enumeration.solver import EnumerationSolver
from jrbm.exact.enumeration.tiles import MAX_UNITS, all_states
from jrbm.exact.interface import Solver
from jrbm.exact.options import LayerName, Options
from jrbm.model.centring import CentredModel
from jrbm.model.checks import without_units
from jrbm.model.rbm import RBM, fewest_bits
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, concrete
from jrbm.runtime.compiling import is_traced
from jrbm.runtime.maths import dot, logsumexp, softmax

# A sum with fewer than 2 to this power states × features is held at once.
_DIRECT_BITS = 18
# What a state costs in the quadratic kernel, however many units are summed out.
_TERMS_IN_A_PRODUCT = 2


def choose_solver(model: CentredModel, options: Options, remedy: str | None = None) -> Solver:
    """Returns the quickest solver for a checked model.

    Args:
        model: The model.
        options: How to take the sum.
        remedy: What the error tells a user to do if the sum is too large, from remedies.py. With
            None, the size is not checked.
    """
    params = model.params
    if remedy is not None:
        check_summable(params, options.max_units, remedy, options.listed)
    can_list = fewest_bits(params) <= min(options.max_units, MAX_UNITS)
    must_list = options.listed is not None or (options.method == "direct" and can_list)
    plan = None if must_list else sparse.choose_plan(params, options.max_units)
    if plan is not None:
        return sparse.EliminationSolver(without_units(params).replace(schema=None), options, plan)
    solver = enumerating_solver(params, options)
    if isinstance(solver, DirectSolver) and not xp.is_host(params):
        return TracedDirectSolver(solver.params, options, model)
    return solver


def enumerating_solver(params: RBM, options: Options) -> EnumerationSolver:
    """Returns a solver that lists the states of a layer, whatever the model's connections."""
    # The weights are already masked, and without these fields more models share a program.
    params = without_units(params).replace(connections=None, schema=None)
    solver = EnumerationSolver(params, options)
    if _suits_direct(solver):
        return DirectSolver(params, options)
    return solver


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DirectSolver(EnumerationSolver):
    """For a sum so small that all its states are held at once, and JAX differentiates it."""

    def log_z(self) -> Array:
        model = self.with_listed_as_hidden()
        return direct.log_z(model, _all_hidden_states(model))

    def log_z_and_gradient(self) -> tuple[Array, RBM]:
        model = self.with_listed_as_hidden()
        states = _all_hidden_states(model)
        log_weights = direct.log_weight(model, states)
        gradient = direct.gradient(model, states, softmax(log_weights))
        return logsumexp(log_weights), self.swap_if_visible_is_listed(gradient)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedDirectSolver(DirectSolver):
    """The same inside a user's `jit`, where a `vmap` over biases should share the weights.

    Attributes:
        model: The model that `params` is the centred form of. Centring flips weights by the biases,
            so it takes the log weights from there, where they come from the user's own weights.
    """

    model: CentredModel

    def log_z(self) -> Array:
        model = self.model if self.lists_visible else self.model.swapped()
        centred = self.with_listed_as_hidden()
        states = _all_hidden_states(centred)
        # The listed layer is the visible one of `model`, and the hidden one of `centred`. A unit's
        # centred bias counts when it is on, or if centring flipped it, when it is off. Written as
        # one product, that shares the states among all models of a `vmap`.
        is_flipped = model.visible.shift
        bias_if_on = centred.hidden_bias * (1 - is_flipped)
        bias_if_off = centred.hidden_bias * is_flipped
        of_biases = dot(xp.hstack([states, 1 - states]), xp.hstack([bias_if_on, bias_if_off]))
        return logsumexp(of_biases + model.summed_out(states))


def _all_hidden_states(params: RBM) -> Array:
    """Returns the features of every hidden state, shaped `(states, features)`."""
    layer = params.hidden_layer
    sizes = tuple(int(size) for size in layer.layout.sizes)
    return layer.features(all_states(sizes, params.weights.dtype))


def _suits_direct(solver: EnumerationSolver) -> bool:
    """Whether a sum is small, and will run as one piece: all in NumPy, or all inside a `jit`."""
    params = solver.params
    bits = solver.listed_layer.layout.num_bits + math.log2(max(params.weights.shape))
    if bits >= _DIRECT_BITS or solver.options.mesh is not None:
        return False
    if not xp.is_host(params):
        # Under `grad` or `vmap` alone, JAX would compile each operation by itself.
        return is_traced()
    # NumPy cannot differentiate in a layer's own parameters.
    has_layer_parameters = bool(jax.tree.leaves((params.visible, params.hidden)))
    return not has_layer_parameters and not solver.options.progress


def count_terms(params: RBM, max_units: int) -> float:
    """Returns the work of log Z, in states times features. It is infinite past `max_units`."""
    plan = sparse.choose_plan(params, max_units)
    if plan is not None:
        return plan.terms
    bits = fewest_bits(params)
    if bits > min(max_units, MAX_UNITS):
        return math.inf
    layouts = (params.layer.layout, params.hidden_layer.layout)
    is_quadratic = any(x.is_linear for x in layouts) and any(x.is_binary for x in layouts)
    terms_per_state = _TERMS_IN_A_PRODUCT if is_quadratic else max(params.weights.shape)
    return terms_per_state * 2**bits


def check_summable(
    params: RBM, max_units: int, remedy: str, listed: LayerName | None = None
) -> None:
    """Raises if no solver can sum over a model, or list the layer that must be `listed`.

    The error ends with the `remedy`.
    """
    if listed is not None:
        _check_listable(params, listed, max_units, remedy)
        return
    bits = fewest_bits(params)
    if bits <= min(max_units, MAX_UNITS):
        return
    if sparse.can_eliminate(params):
        sparse.check_width(params, max_units, remedy)
        return
    subject = f"A {params.layer.num_columns}×{params.hidden_layer.num_columns} model"
    check_enumerable(bits, max_units, subject, remedy + _advice_on_sparsity(params))


def _advice_on_sparsity(params: RBM) -> str:
    """Returns a further sentence for an error, if a sum along a graph could be on a user's mind."""
    is_discrete = params.layer.layout.is_discrete and params.hidden_layer.layout.is_discrete
    if params.connections is not None:
        return ". Connections shorten the sums of discrete models alone"
    if not params.hidden_layer.layout.is_discrete:
        return ". For a sparse Ising model, use jrbm.ising"
    weights = concrete(params.weights)
    if is_discrete and weights is not None and np.mean(weights == 0) > 0.5:
        return (
            ". Most of its weights are 0, so params.replace(connections=params.weights != 0) may "
            "make the sum cheap"
        )
    return ""


def _check_listable(params: RBM, listed: LayerName, max_units: int, remedy: str) -> None:
    layer = params.layer if listed == "visible" else params.hidden_layer
    if not layer.layout.is_discrete:
        other = "hidden" if listed == "visible" else "visible"
        raise ValueError(
            f"The {listed} layer has continuous columns, so its states cannot be summed over. Pass "
            f"layer='{other}', or {remedy}."
        )
    check_enumerable(layer.layout.num_bits, max_units, f"The {listed} layer", remedy)


def exceeds(bits: float | np.ndarray, max_units: int) -> Any:
    """Says whether a sum over `2**bits` states is past the caller's limit, or the library's."""
    return np.round(bits, 9) > min(max_units, MAX_UNITS)


def check_enumerable(bits: float, max_units: int, subject: str, remedy: str) -> None:
    """Raises if a sum over `2**bits` states `exceeds` its limit."""
    if not exceeds(bits, max_units):
        return
    needed = math.ceil(round(bits, 9))
    if needed > MAX_UNITS:
        advice = f"No max_units allows more than 2^{MAX_UNITS}, so {remedy}"
    else:
        advice = f"Pass max_units={needed} (each unit doubles the time), or {remedy}"
    raise ValueError(
        f"{subject} needs a sum over 2^{round(bits, 1):g} states, which is too large for "
        f"max_units={max_units}. {advice}."
    )
