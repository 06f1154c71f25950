"""The one preparation for every exact call: check, recentre, choose the layer to list, and undo."""

import math
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jrbm._base import checks, jit_light, meshes, random
from jrbm._exact import sums
from jrbm._exact.draws import draw_listed
from jrbm._exact.kernels import Sides
from jrbm._exact.sums import Options
from jrbm._exact.tiles import MAX_UNITS
from jrbm._layers import Binary
from jrbm._model import (
    RBM,
    Frame,
    Moments,
    check_params,
    prefers_visible,
    recentre,
    visible_input,
    with_finite_biases,
)


def check_enumerable(bits: float, max_units: int, subject: str, alternative: str) -> None:
    """Refuses a sum over `2**bits` states that is past the caller's limit, or the library's."""
    needed = math.ceil(round(bits, 9))
    if needed <= min(checks.check_count(max_units, "max_units", minimum=0), MAX_UNITS):
        return
    if needed > MAX_UNITS:
        remedy = f"No max_units allows more than 2^{MAX_UNITS}, so {alternative}"
    else:
        remedy = f"Pass max_units={needed} (each unit doubles the time), or {alternative}"
    raise ValueError(
        f"{subject} needs a sum over 2^{round(bits, 1):g} states, which is too large for "
        f"max_units={max_units}. {remedy}."
    )


def check_size(params: RBM, max_units: int, alternative: str, prefix: str = "A") -> None:
    layer, num_hidden = params.layer, len(params.hidden_bias)
    subject = f"{prefix} {layer.num_columns}×{num_hidden} model"
    check_enumerable(min(layer.num_bits, num_hidden), max_units, subject, alternative)


@jit_light
def _sides(params: RBM) -> Sides:
    params = with_finite_biases(params)
    # A layer's own parameters only change the units of its states, so no sum depends on them.
    visible, hidden = jax.tree.map(lambda _: None, params.layer), Binary(len(params.hidden_bias))
    if prefers_visible(params):
        return Sides(params.weights.T, params.hidden_bias, params.visible_bias, hidden, visible)
    return Sides(params.weights, params.visible_bias, params.hidden_bias, visible, hidden)


@jit_light
def _visible_features(seeds: jax.Array, params: RBM, listed: jax.Array) -> jax.Array:
    if prefers_visible(params):
        return params.layer.features(listed)
    return params.layer.draw(seeds, visible_input(params, listed))


class Sum(NamedTuple):
    """The sums over a checked model. Each lists whichever layer has fewer states."""

    params: RBM
    options: Options

    def log_z(self) -> jax.Array:
        return sums.log_z(_sides(self.params), self.options)

    def log_z_and_moments(self) -> tuple[jax.Array, Moments]:
        log_z, (both, summed, listed) = sums.log_z_and_gradient(_sides(self.params), self.options)
        if prefers_visible(self.params):
            return log_z, Moments(listed, summed, both.T)
        return log_z, Moments(summed, listed, both)

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """The features of independent visible states."""
        listed_seeds, visible_seeds = random.make_seeds(key, (2, count))
        listed = sums.with_plan(draw_listed, _sides(self.params), self.options, listed_seeds)
        return _visible_features(visible_seeds, self.params, listed)


def prepare(
    params: RBM, max_units: int, alternative: str | None, mesh: Mesh | None = None, **options: Any
) -> tuple[Sum, Frame]:
    """The sums over a recentred model, and the frame that leads back to the caller's.

    A model that is too large is refused with the `alternative`. With none, any size will do.
    """
    meshes.check_mesh(mesh)
    params = check_params(meshes.replicated(params))
    if alternative is not None:
        check_size(params, max_units, alternative)
    frame = recentre(params)
    return Sum(frame.params, Options(mesh=mesh, **options)), frame
