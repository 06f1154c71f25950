"""The last states of a run as samples of equal weight, and the questions that they answer."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.mcmc.annealing.annealer import Annealer
from jrbm.mcmc.annealing.averages import Average, Samples, average, average_squared_deviation
from jrbm.mcmc.annealing.diagnostics import Estimate
from jrbm.mcmc.annealing.measured import MIN_EFFECTIVE_CHAINS, Measured
from jrbm.mcmc.annealing.particles import Particles, equalise
from jrbm.mcmc.annealing.path import Path
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, Scalar, concrete, to_host
from jrbm.runtime.compiling import call_compiled
from jrbm.runtime.flattening import flatten_function
from jrbm.runtime.public import public_function
from jrbm.runtime.trees import static_partial

# `average`, or a function with its arguments.
Measure: TypeAlias = Callable[..., Average]
# Samples are held as they are drawn, in the joined result, and in its copy on the device.
COPIES_OF_SAMPLES = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Population:
    """Annealed samples, in which each mode has its right share. Printed, it gives the verdict.

    With rows of evidence, or several temperatures, each has samples of its own, and every result
    has an entry for each.

    Attributes:
        states: The samples, which have equal weights and come in random order. They have no
            gradient.
        log_probs: The estimated log probability of each, shaped as `states` without its last axis.
        families: Shaped likewise. Samples with the same number descend from one chain, and so are
            not independent.
        estimate: The `Estimate` of log Z from the same run, with all its diagnostics.
        far_states: A few random states. They show what a function that is constant on the samples
            could be elsewhere.
        sample_axis: The axis of `states` along which the samples lie, counted from the end.
    """

    states: Array
    log_probs: Array
    families: Array
    estimate: Estimate
    far_states: Array
    sample_axis: int = dataclasses.field(default=-2, metadata={"static": True})

    @property
    def reliable(self) -> Array:
        """False if any diagnostic failed. Then a mode may have the wrong share, or be missing."""
        return self.estimate.reliable

    @property
    def log_z(self) -> Measured:
        """log Z. Given evidence it is the log weight of the known columns, `-free_energy`."""
        return Measured(self.estimate.log_z, self.estimate.stderr, self.estimate.reliable)

    @public_function
    def mean(self, fn: Callable[[jax.Array], Any] | None = None) -> Measured:
        """The mean of `fn(state)`, or with no `fn` of the states themselves, with an error bar.

        Its derivatives, in the model and in whatever `fn` closes over, are consistent estimates.

        Args:
            fn: A JAX function of one state. It returns an array, or a pytree of them.

        Examples:
            >>> import jax, jrbm
            >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
            >>> population = jrbm.anneal(jax.random.key(0), model, num_sweeps=50_000)
            >>> agree = population.mean(lambda v: v[0] == v[1])
            >>> print(agree.reliable, abs(agree.value - 0.3571) < 4 * agree.stderr < 0.1)
            True True
        """
        if fn is None:
            return self._measured(_average_states(self._samples()))
        return self._of_function(fn, average)

    @public_function
    def variance(self, fn: Callable[[jax.Array], Any]) -> Measured:
        """The variance of each entry of `fn(state)`, with an error bar. `fn` is as in `mean`.

        β² times that of the energy is the heat capacity. A complex entry's real and imaginary
        parts each get their own.
        """
        return self._of_function(fn, average_squared_deviation)

    def _of_function(self, fn: Callable[[jax.Array], Any], measure: Measure) -> Measured:
        if not callable(fn):
            raise ValueError(
                f"fn is a {type(fn).__name__}, but must be a function of one state, such as "
                "lambda state: state.sum()."
            )
        state = jax.ShapeDtypeStruct(self.states.shape[-1:], self.log_probs.dtype)
        flat = flatten_function(fn, state, may_share=True)
        of_rows = Partial(_on_each_row, flat.function)
        least_reach = flat.is_boolean().astype(state.dtype)
        averaging = static_partial(
            _average_each, of_rows, least_reach, measure=measure, size=flat.numbers_per_state
        )
        vectors = self._measured(to_host(call_compiled(averaging, self._samples())))
        return Measured(
            flat.unflatten(vectors.value), flat.unflatten(vectors.stderr), vectors.reliable
        )

    @public_function
    def entropy(self) -> Measured:
        """The entropy of the states in nats: of an RBM's visible layer, or of a row's holes.

        With real columns it is a differential entropy, in the data's units.
        """
        samples = self._samples()
        surprisals = -samples.log_probs[..., None]
        mean = self._measured(
            _average_states(samples._replace(states=surprisals, far_states=surprisals[..., :1, :]))
        )
        # Both errors come from one run, so they may add up.
        stderr = mean.stderr[..., 0] + to_host(self.estimate.stderr)
        return Measured(mean.value[..., 0], stderr, mean.reliable)

    def _samples(self) -> Samples:
        """Returns the samples of each distribution, with any rows or temperatures leading."""
        population = to_host(self)
        axis = self.sample_axis
        dtype = self.log_probs.dtype
        return Samples(
            states=xp.moveaxis(population.states, axis, -2).astype(dtype, copy=False),
            families=xp.moveaxis(population.families, axis + 1, -1),
            log_probs=xp.moveaxis(population.log_probs, axis + 1, -1),
            far_states=xp.moveaxis(population.far_states, axis, -2).astype(dtype, copy=False),
            missed_share=population.estimate.missed_share,
        )

    def _measured(self, means: Average) -> Measured:
        """Gives some means their verdict, which also needs enough independent samples."""
        is_sound = (means.num_effective >= MIN_EFFECTIVE_CHAINS) & xp.isfinite(means.mean).all(-1)
        return Measured(means.mean, means.stderr, to_host(self.reliable) & is_sound)

    def __repr__(self) -> str:
        has_values = isinstance(self.estimate, Estimate) and isinstance(self.reliable, Array)
        reliable = concrete(self.reliable) if has_values else None
        if reliable is None:
            return f"Population(states={self.states!r}, estimate={self.estimate!r})"
        samples = f"{self.states.shape[self.sample_axis]:,} samples"
        if reliable.ndim == 0:
            return f"Population of {samples}: {self.estimate}"
        heading = f"Population of {samples} for each of {reliable.size:,} distributions"
        if reliable.all():
            return f"{heading}, all reliable"
        place = np.unravel_index(reliable.argmin(), reliable.shape)
        first = jax.tree.map(lambda field: field[place], to_host(self.estimate))
        index = [int(number) for number in place]
        return f"{heading}, {(~reliable).sum():,} of them unreliable. At {index}, {first}"


def draw_samples(
    annealer: Annealer,
    path: Path,
    schedule: Array,
    particles: Particles,
    *,
    num_reverse: int,
    num_steps: Scalar | int,
    num_samples: int,
) -> tuple[Particles, Array]:
    """Gives the particles at the end of a run equal weights, and picks some at random.

    Resampling leaves copies, so all then take `num_steps` at the schedule's last β, and part.

    Returns:
        The particles, and the rows of those forward ones that are the samples.
    """
    particles = equalise(annealer.next_seed(), particles, num_reverse, path.chain_axis)
    particles = annealer.run(path, xp.full_like(schedule, schedule[-1]), particles, num_steps)
    lots = random.spawn(annealer.next_seed(), len(particles.seeds) - num_reverse)[:, 0]
    return particles, num_reverse + xp.argsort(lots, stable=True)[:num_samples]


def _on_each_row(function: Partial, states: Array) -> Array:
    return jax.vmap(function)(states)


def _unchanged(states: Array) -> Array:
    return states


def _average_states(samples: Samples) -> Average:
    """Averages the states themselves. Concrete ones need no compiled program."""
    width = samples.states.shape[-1]
    least_reach = np.zeros(width, samples.states.dtype)
    averaging = static_partial(_average_each, Partial(_unchanged), least_reach, size=width)
    return averaging(samples) if xp.is_host(samples) else call_compiled(averaging, samples)


def _average_each(
    function: Partial,
    least_reach: Array,
    samples: Samples,
    *,
    size: int,
    measure: Measure = average,
) -> Average:
    """Averages a function over one distribution's samples after another, on any leading axes."""
    shape = samples.missed_share.shape
    count = math.prod(shape)
    flat = jax.tree.map(lambda field: field.reshape(count, *field.shape[len(shape) :]), samples)
    if count == 0:
        empty = np.zeros((*shape, len(least_reach)), least_reach.dtype)
        return Average(empty, empty, empty[..., 0])

    def average_one(_: None, one: Samples) -> tuple[None, Average]:
        return None, measure(function, least_reach, one, size=size)

    _, averages = xp.scan(average_one, None, flat)
    return jax.tree.map(lambda field: field.reshape(shape + field.shape[1:]), averages)
