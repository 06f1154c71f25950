"""Exact, fast probabilities for restricted Boltzmann machines, in JAX."""

from jrbm import plot
from jrbm.convert import from_sklearn, to_sklearn
from jrbm.exact.information import entropy, kl_divergence
from jrbm.exact.marginal import free_energy, hidden_mean, impute, log_marginal
from jrbm.exact.observables import covariance, expectation
from jrbm.exact.partition import Moments, log_partition, moments
from jrbm.exact.states import MostProbable, most_probable, sample
from jrbm.files import load, load_schema, save
from jrbm.ising.convert import from_ising, from_spins, to_ising, to_spins
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.mixed import Mixed
from jrbm.layers.rectified import DoubleRectified, Rectified
from jrbm.mcmc.ais import AISResult, ais
from jrbm.mcmc.diagnostics import Estimate
from jrbm.mcmc.estimate import estimate_log_partition
from jrbm.mcmc.gibbs import gibbs, sample_hidden, sample_visible
from jrbm.model.checks import transpose
from jrbm.model.conditionals import conditionals, log_pseudolikelihood
from jrbm.model.couplings import couplings
from jrbm.model.energies import energy, visible_mean
from jrbm.model.init import init
from jrbm.model.rbm import RBM
from jrbm.tables.schema import Schema
from jrbm.train.fit import fit
from jrbm.train.losses import contrastive_loss
from jrbm.train.results import FitResult, History
from jrbm.train.state import FitState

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

# It needs the names above.
from jrbm import pickles

pickles.install()
