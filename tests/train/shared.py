"""An optimizer and a small problem that several tests of training use."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import jrbm
from tests import oracle
from tests.joint import Truth

KEY = jax.random.key(0)


def _zeros_like(tree):
    return jax.tree.map(jnp.zeros_like, tree)


def _add_to_total(gradient, total, params=None):
    return _zeros_like(gradient), jax.tree.map(jnp.add, total, gradient)


# An optimizer that moves nothing. Its state is the sum of the gradients that it was given.
SPY = optax.GradientTransformation(_zeros_like, _add_to_total)

# So few rows that a model soon overfits them.
_TRUTH = Truth("b" * 8, 2, 1.5)
FEW_ROWS = _TRUTH.draw(12)
HELD_OUT = _TRUTH.draw(300, seed=1)
START = oracle.random_model(8, 6, 0.1)
fit_few_rows = partial(jrbm.fit, KEY, START, FEW_ROWS, callback_every=20)
