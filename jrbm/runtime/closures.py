"""A user's function as a pytree, so that compiled loops and derivatives see what it closes over."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.tree_util import Partial

from jrbm.runtime.arrays import Array, is_key, key_words
from jrbm.runtime.compiling import is_traced

# Where a lowered program has one of these, it refers to a Python function or to an array that its
# text does not show. So equal texts need not be equal programs.
_OUTSIDE_THE_TEXT = ("callback", "jax.const")


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function that takes its constants as a first argument.

    Attributes:
        jaxpr: Its steps.
        key_kinds: For each constant, its kind of random key, or None if it is a plain array.
        identity: Programs with equal identities share whatever has been compiled for either.
    """

    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    key_kinds: list[Any] = dataclasses.field(compare=False)
    identity: Hashable

    def __call__(self, constants: list[Array], argument: Array) -> Array:
        restored = [
            words if kind is None else jax.random.wrap_key_data(jnp.asarray(words), impl=kind)
            for words, kind in zip(constants, self.key_kinds, strict=True)
        ]
        (result,) = core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, restored))(argument)
        return result


def hoist_constants(
    function: Callable[[jax.Array], jax.Array], like: jax.ShapeDtypeStruct, may_share: bool
) -> Partial:
    """Traces a function of one array, and makes the arrays that it closes over into leaves.

    It is traced on every call, so a global that has changed is never stale.

    Args:
        function: It takes an array shaped as `like`, and returns one array.
        like: The shape and dtype of its argument.
        may_share: Whether functions that JAX lowers to the same text may share compiled programs.
            That text omits custom derivatives, so pass False if the argument may be differentiated.

    Returns:
        A callable pytree that acts as `function`.
    """
    # The lambda is new each time, which keeps JAX from reusing an earlier trace.
    traced = jax.make_jaxpr(lambda argument: function(argument))(like)
    # A copy, since the user may change a NumPy array later.
    constants = [x if isinstance(x, jax.Array) else np.array(x) for x in traced.consts]
    key_kinds = [jax.random.key_impl(x) if is_key(x) else None for x in constants]
    leaves = [key_words(constant) for constant in constants]
    # A jaxpr may hold its constants, and a static field must hold no tracer.
    jaxpr = core.ClosedJaxpr(traced.jaxpr, [None] * len(constants)).jaxpr
    program = _Program(jaxpr, key_kinds, identity=object())

    if may_share and not is_traced(constants):
        lowered = jax.jit(lambda *args: program(*args), keep_unused=True).lower(leaves, like)
        text = lowered.as_text()
        if not any(word in text for word in _OUTSIDE_THE_TEXT):
            program = dataclasses.replace(program, identity=text)
    return Partial(program, leaves)


def largest_array(jaxpr: core.Jaxpr) -> int:
    """Returns the size of the largest array that a traced function makes, at any depth."""
    sizes = [1]
    for equation in jaxpr.eqns:
        sizes += [getattr(output.aval, "size", 1) for output in equation.outvars]
        sizes += [largest_array(inner) for inner in core.jaxprs_in_params(equation.params)]
    return max(sizes)
