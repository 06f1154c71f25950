"""A sampler for dimod that returns a model's lowest states, exactly."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from jrbm import ising
from jrbm.runtime.checks import check_count, import_extra

dimod = import_extra("dimod", "dimod")


class ExactSolver(dimod.Sampler):  # type: ignore[name-defined]
    """A `dimod.Sampler` that gives the lowest states of a binary quadratic model.

    Unlike `dimod.ExactSolver` it does not store every state, so it reaches dense models of about 40
    variables, and sparse ones of thousands.

    Examples:
        >>> from jrbm.dimod import ExactSolver
        >>> best = ExactSolver().sample_ising({"a": 1}, {("a", "b"): -2}).first
        >>> print(best.sample["b"], best.energy)
        -1 -3.0
    """

    @property
    def parameters(self) -> dict[str, list[str]]:
        """The keywords that `sample` takes, each with the properties that bear on it."""
        return {"num_reads": [], "max_units": [], "mesh": [], "progress": []}

    @property
    def properties(self) -> dict[str, Any]:
        """It has none."""
        return {}

    def sample(
        self,
        bqm: Any,
        num_reads: int = 1,
        *,
        max_units: int = 32,
        mesh: Mesh | None = None,
        progress: bool | None = None,
        **unknown: Any,
    ) -> Any:
        """Returns a `dimod.SampleSet` of the lowest states, all distinct and lowest first.

        Args:
            bqm: A `dimod.BinaryQuadraticModel`. One with no variables gives no samples.
            num_reads: How many states to return. If the model has fewer, all are returned.
            max_units: As in `jrbm.ising.log_partition`. So are `mesh` and `progress`.
            unknown: Other samplers' keywords are ignored with a warning, as dimod asks.
        """
        self.remove_unknown_kwargs(**unknown)
        k = check_count(num_reads, "num_reads")
        if isinstance(bqm, dimod.BinaryQuadraticModel) and not bqm.num_variables:
            return dimod.SampleSet.from_samples([], bqm.vartype, energy=[])
        model = ising.from_dimod(bqm)
        best = ising.lowest(model, k, max_units=max_units, mesh=mesh, progress=progress)
        samples = (best.states.astype(np.int8), model.labels)
        return dimod.SampleSet.from_samples(samples, bqm.vartype, energy=best.energies)
