"""Exact, fast probabilities for restricted Boltzmann machines, in JAX."""

import sys as _sys

from jrbm import _anneal, _model, _train, plot
from jrbm._anneal import AISResult, Estimate, ais, estimate_log_partition
from jrbm._exact import (
    MostProbable,
    covariance,
    entropy,
    expectation,
    free_energy,
    hidden_mean,
    impute,
    kl_divergence,
    log_marginal,
    log_partition,
    moments,
    most_probable,
    sample,
)
from jrbm._io import (
    Schema,
    from_ising,
    from_sklearn,
    from_spins,
    load,
    load_schema,
    save,
    to_ising,
    to_sklearn,
    to_spins,
)
from jrbm._layers import Binary, Categorical, DoubleRectified, Gaussian, Mixed, Rectified
from jrbm._model import (
    RBM,
    Moments,
    conditionals,
    couplings,
    energy,
    gibbs,
    init,
    log_pseudolikelihood,
    sample_hidden,
    sample_visible,
    transpose,
    visible_mean,
)
from jrbm._train import FitResult, FitState, History, contrastive_loss, fit

# A pickle names the module of each class, and released ones name these.
_sys.modules.update(
    dict.fromkeys(["jrbm._params", "jrbm._kernels"], _model)
    | dict.fromkeys(["jrbm._ais", "jrbm._verdict"], _anneal)
    | dict.fromkeys(["jrbm._fit", "jrbm._update"], _train)
    | dict.fromkeys(["jrbm._history", "jrbm._train.history"], _train.results)
)

__all__ = [
    "RBM",
    "AISResult",
    "Binary",
    "Categorical",
    "DoubleRectified",
    "Estimate",
    "FitResult",
    "FitState",
    "Gaussian",
    "History",
    "Mixed",
    "Moments",
    "MostProbable",
    "Rectified",
    "Schema",
    "ais",
    "conditionals",
    "contrastive_loss",
    "couplings",
    "covariance",
    "energy",
    "entropy",
    "estimate_log_partition",
    "expectation",
    "fit",
    "free_energy",
    "from_ising",
    "from_sklearn",
    "from_spins",
    "gibbs",
    "hidden_mean",
    "impute",
    "init",
    "kl_divergence",
    "load",
    "load_schema",
    "log_marginal",
    "log_partition",
    "log_pseudolikelihood",
    "moments",
    "most_probable",
    "plot",
    "sample",
    "sample_hidden",
    "sample_visible",
    "save",
    "to_ising",
    "to_sklearn",
    "to_spins",
    "transpose",
    "visible_mean",
]
