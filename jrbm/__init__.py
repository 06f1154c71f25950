"""Exact, fast probabilities for binary restricted Boltzmann machines, in JAX."""

from jrbm._data import init
from jrbm._exact import log_partition
from jrbm._gibbs import gibbs, sample_hidden, sample_visible
from jrbm._io import load, save
from jrbm._marginal import log_marginal
from jrbm._model import energy, free_energy, hidden_mean, visible_mean
from jrbm._params import RBM, transpose

__all__ = [
    "RBM",
    "energy",
    "free_energy",
    "gibbs",
    "hidden_mean",
    "init",
    "load",
    "log_marginal",
    "log_partition",
    "sample_hidden",
    "sample_visible",
    "save",
    "transpose",
    "visible_mean",
]
