"""Exact, fast probabilities for binary restricted Boltzmann machines, in JAX."""

from jrbm import plot
from jrbm._ais import AISResult, ais
from jrbm._convert import from_sklearn, from_spins, to_sklearn, to_spins
from jrbm._data import init
from jrbm._estimate import estimate_log_partition
from jrbm._exact import log_partition, moments, sample
from jrbm._fit import FitResult, fit
from jrbm._gibbs import gibbs, sample_hidden, sample_visible
from jrbm._history import History
from jrbm._io import load, save
from jrbm._kernels import Moments
from jrbm._losses import contrastive_loss, log_pseudolikelihood
from jrbm._marginal import impute, log_marginal
from jrbm._model import energy, free_energy, hidden_mean, visible_mean
from jrbm._params import RBM, transpose
from jrbm._update import FitState
from jrbm._verdict import Estimate

__all__ = [
    "RBM",
    "AISResult",
    "Estimate",
    "FitResult",
    "FitState",
    "History",
    "Moments",
    "ais",
    "contrastive_loss",
    "energy",
    "estimate_log_partition",
    "fit",
    "free_energy",
    "from_sklearn",
    "from_spins",
    "gibbs",
    "hidden_mean",
    "impute",
    "init",
    "load",
    "log_marginal",
    "log_partition",
    "log_pseudolikelihood",
    "moments",
    "plot",
    "sample",
    "sample_hidden",
    "sample_visible",
    "save",
    "to_sklearn",
    "to_spins",
    "transpose",
    "visible_mean",
]
