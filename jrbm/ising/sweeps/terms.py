"""The log weight of each chain, as a difference from that of one reference state.

Only the edges and fields at which a chain differs from the reference add anything. So if that is a
likely state, large couplings round little away.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.sweeps.rows import entry
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import padded_count

# A CPU adds the terms of a chunk at once. A long running sum would round much, so it adds up the
# chunks of each page first.
_TERMS_PER_CHUNK = 4
_CHUNKS_PER_PAGE = 128
_MIN_CHUNKS = 512


class Terms(NamedTuple):
    """A sum of terms `coefficient·(product - origin)`, where each product is of one spin or two.

    Attributes:
        factors: The spins of each product, shaped `(chunks, terms of a chunk, factors)`.
        coefficients: Shaped `(chunks, terms of a chunk)`, with 0 for padding.
        origins: The products in the reference state, shaped likewise.
        num_chunks: All chunks from this one on are 0.
    """

    factors: Array
    coefficients: Array
    origins: Array
    num_chunks: Array

    @classmethod
    def of(cls, factors: np.ndarray, coefficients: Array, reference: Array) -> "Terms":
        """Cuts terms into chunks. `factors` has a row of spins for each of the `coefficients`."""
        num_chunks = math.ceil(len(factors) / _TERMS_PER_CHUNK)
        shape = (padded_count(num_chunks, _MIN_CHUNKS), _TERMS_PER_CHUNK)
        padding = (0, math.prod(shape) - len(factors))
        factors = np.pad(factors, (padding, (0, 0))).reshape(*shape, -1).astype(np.int32)
        return cls(
            factors=factors,
            coefficients=xp.pad(coefficients, padding).reshape(shape),
            origins=xp.rows_at(reference, factors).prod(-1).astype(coefficients.dtype),
            num_chunks=xp.where(xp.any(coefficients != 0), num_chunks, 0).astype(np.int32),
        )

    def magnitudes(self) -> "Terms":
        """Returns the sum of the same terms' absolute values."""
        return self._replace(coefficients=-self.origins * xp.abs(self.coefficients))

    def total(self, spins: Array) -> jax.Array:
        """Returns the sum for each chain."""
        return lax.platform_dependent(spins, cpu=self._total_by_chunks, default=self._total_at_once)

    def _total_at_once(self, spins: Array) -> jax.Array:
        """XLA stores the terms of a reduction, so those of a chunk are added one by one first."""
        dtype = self.coefficients.dtype
        sums = jnp.zeros((), dtype)
        for term in range(_TERMS_PER_CHUNK):
            first, *others = (
                jnp.asarray(spins).at[rows].get(mode="promise_in_bounds").astype(dtype)
                for rows in self.factors[:, term].T
            )
            changes = math.prod(others, start=first) - self.origins[:, term, None]
            sums += self.coefficients[:, term, None] * changes
        return sums.sum(0)

    def _total_by_chunks(self, spins: Array) -> jax.Array:
        zeros = jnp.zeros(spins.shape[1], self.coefficients.dtype)

        def add_chunk(chunk: Array, total: Array) -> Array:
            tables = (self.factors, self.coefficients, self.origins)
            for rows, coefficient, origin in zip(*(entry(x, chunk) for x in tables), strict=True):
                # A CPU multiplies floats faster than bytes.
                first, *others = (entry(spins, row).astype(total.dtype) for row in rows)
                total += coefficient * (math.prod(others, start=first) - origin)
            return total

        def add_page(page: Array, total: Array) -> Array:
            start = page * _CHUNKS_PER_PAGE
            stop = jnp.minimum(start + _CHUNKS_PER_PAGE, self.num_chunks)
            return total + lax.fori_loop(start, stop, add_chunk, zeros)

        num_pages = (self.num_chunks + _CHUNKS_PER_PAGE - 1) // _CHUNKS_PER_PAGE
        return lax.fori_loop(np.int32(0), num_pages, add_page, zeros)


class RelativeWeight(NamedTuple):
    """The terms of a log weight, against one reference state.

    Attributes:
        edges: The terms of the edges.
        fields: Those of the fields.
        reference_field_sum: `fields·s` in the reference state.
    """

    edges: Terms
    fields: Terms
    reference_field_sum: Array

    @classmethod
    def of(cls, form: SpinForm, reference: Array) -> "RelativeWeight":
        return cls(
            edges=Terms.of(form.edges, form.couplings, reference),
            fields=Terms.of(np.arange(form.num_spins)[:, None], form.fields, reference),
            reference_field_sum=xp.sum(form.fields * reference.astype(form.fields.dtype)),
        )

    def magnitudes(self) -> "RelativeWeight":
        """Returns what adds up the terms' absolute values, which set their rounding."""
        return self._replace(edges=self.edges.magnitudes(), fields=self.fields.magnitudes())

    def log_weights(self, spins: Array) -> jax.Array:
        """Returns each chain's log weight, less that of the reference."""
        return self.edges.total(spins) + self.fields.total(spins)
