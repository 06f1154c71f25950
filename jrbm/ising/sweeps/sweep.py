"""The sweep that suits the device, and the array of spins that it works on."""

import dataclasses

import jax
import numpy as np
from jax import lax

from jrbm.ising.sweeps.blocks import BlockSweep
from jrbm.ising.sweeps.colours import ColourSweep
from jrbm.ising.sweeps.flips import FlipRule
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.sweeps.rows import RowSweep
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import padded_count
from jrbm.runtime.compiling import is_traced
from jrbm.runtime.machine import default_device

# Smaller models are padded to so many rows, and share their programs.
_MIN_ROWS = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sweep:
    """The tables of a model's sweeps. A traced call does not yet know its device, and needs both.

    Attributes:
        on_cpu: The sweep of a CPU.
        on_accelerator: That of any other device, or None to use the first there too.
        num_rows: The rows of the array of spins. Those past the model's own are padding.
    """

    on_cpu: RowSweep | BlockSweep
    on_accelerator: ColourSweep | None
    num_rows: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, form: SpinForm) -> "Sweep":
        num_rows = padded_count(form.num_spins, _MIN_ROWS)
        on_cpu = BlockSweep.of(form) if BlockSweep.suits(form) else RowSweep.of(form, num_rows)
        if default_device().platform == "cpu" and not is_traced(form):
            return cls(on_cpu, None, num_rows)
        return cls(on_cpu, ColourSweep.of(form, num_rows), num_rows)

    @classmethod
    def by_rows(cls, form: SpinForm) -> "Sweep":
        """Returns the sweep that can also update a single spin, on any graph and device."""
        num_rows = padded_count(form.num_spins, _MIN_ROWS)
        return cls(RowSweep.of(form, num_rows), None, num_rows)

    def start(self, seeds: Array, states: Array, is_random: Array) -> Array:
        """Returns the spins of chains that start at rows of `states`, or at random if flagged."""
        random_spins = 2 * random.bits(seeds, self.num_rows).astype(np.int8) - 1
        padding = ((0, 0), (0, self.num_rows - states.shape[1]))
        given = xp.pad(states.astype(np.int8), padding, constant_values=1)
        return xp.where(is_random[:, None], random_spins, given).T.copy()

    def apply(self, spins: Array, rule: FlipRule) -> jax.Array:
        """Offers each spin of each chain a flip."""
        if self.on_accelerator is None:
            return self.on_cpu.apply(spins, rule)
        return lax.platform_dependent(
            spins, rule, cpu=self.on_cpu.apply, default=self.on_accelerator.apply
        )
