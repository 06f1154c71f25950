"""Evidence: the model that is left once some spins are known."""

from collections.abc import Hashable, Mapping

import numpy as np

from jrbm.ising import inputs, mappings
from jrbm.ising.model import Ising, check_ising, working_dtype
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless


def fix_spins(model: Ising, values: Mapping[Hashable, ArrayLike]) -> Ising:
    """The model of the other spins, given the values of some.

    Each of its states has the energy that the whole state has in `model`. So every question about
    it is the conditional one, and its log Z less that of `model` is the evidence's log probability.

    Args:
        model: The model.
        values: `{spin: value}`, in the model's own values. A spin is named by its label, or if the
            model has none by its number.

    Returns:
        A model whose `labels` are the labels, or else the numbers, that its spins had in `model`.

    Examples:
        >>> from jrbm import ising
        >>> rest = ising.fix_spins(ising.Ising([1.0, -2.0], edges=[(0, 1), (1, 2)]), {1: -1})
        >>> print(rest.labels, rest.fields)
        (0, 2) [-1.  2.]
    """
    model = check_ising(model)
    spins = model.labels or range(model.num_spins)
    is_free, known = _read_evidence(model, values)
    dtype = np.float64 if xp.is_host(model, known) else working_dtype(model)
    couplings, fields, known = (x.astype(dtype) for x in (model.couplings, model.fields, known))

    first, second = model.edges.T
    # `known` is 0 at the free spins, so each product counts only the edges that it should.
    pulls = xp.concatenate([couplings * known[second], couplings * known[first]])
    new_fields = fields + inputs.sum_by_place(pulls, np.append(first, second), model.num_spins)
    fixed_terms = (couplings * known[first] * known[second]).sum() + (fields * known).sum()

    is_kept = is_free[model.edges].all(1)
    new_numbers = np.cumsum(is_free) - 1
    return Ising(
        couplings[is_kept],
        new_fields[is_free],
        edges=new_numbers[model.edges[is_kept]],
        offset=model.offset.astype(dtype) - fixed_terms,
        labels=[spin for spin, is_left in zip(spins, is_free, strict=True) if is_left],
        binary=model.binary,
    )


def _read_evidence(model: Ising, values: Mapping[Hashable, ArrayLike]) -> tuple[np.ndarray, Array]:
    """Returns which spins are free, and a value for each spin, which is 0 for those."""
    if not hasattr(values, "items") or hasattr(values, "toarray"):
        raise ValueError(
            f"values is a {type(values).__name__}, but must be a dictionary {{spin: value}}, such "
            f"as {{0: {model.values[0]}}}."
        )
    values = dict(values.items())
    spins = model.labels or range(model.num_spins)
    known = mappings.read_fields(values, spins, "values")
    is_free = np.array([spin not in values for spin in spins])
    if not is_free.any():
        raise ValueError(
            "values fixes every spin, which leaves no model. For a whole state, use "
            "jrbm.ising.energy(model, values) or jrbm.ising.log_prob."
        )
    lower, higher = model.values
    is_valid = is_free | (known == lower) | (known == higher)
    if not xp.is_host(known):
        return is_free, nan_unless(is_valid.all(), known)
    if not is_valid.all():
        place = int(is_valid.argmin())
        raise ValueError(
            f"values gives {known[place]:g} to spin {spins[place]!r}, but this model's values are "
            f"{lower} and {higher}."
        )
    return is_free, known
