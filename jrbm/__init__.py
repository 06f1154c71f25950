"""Exact, fast probabilities for restricted Boltzmann machines, in JAX."""

from jrbm import ising, plot
from jrbm.convert import from_sklearn, to_sklearn
from jrbm.core import free_energy, log_marginal, log_partition
from jrbm.exact.entropy import entropy, kl_divergence
from jrbm.exact.expectation import expectation
from jrbm.exact.moments import Moments, covariance, hidden_mean, impute, moments
from jrbm.exact.sampling import sample
from jrbm.exact.top_k import MostProbable, most_probable
from jrbm.files import load, load_schema, save
from jrbm.ising.convert import from_ising, from_spins, to_ising, to_spins
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.mixed import Mixed
from jrbm.layers.rectified import DoubleRectified, Rectified
from jrbm.mcmc.ais import AISResult, ais
from jrbm.mcmc.annealing.diagnostics import Estimate
from jrbm.mcmc.annealing.measured import Measured
from jrbm.mcmc.annealing.population import Population
from jrbm.mcmc.estimate import estimate_log_partition
from jrbm.mcmc.gibbs import gibbs, sample_hidden, sample_visible
from jrbm.mcmc.marginal import estimate_log_marginal
from jrbm.mcmc.sampling import anneal
from jrbm.model.conditionals import conditionals, log_pseudolikelihood
from jrbm.model.couplings import couplings
from jrbm.model.energies import energy, visible_mean
from jrbm.model.init import init
from jrbm.model.rbm import RBM
from jrbm.model.transpose import transpose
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
    "Measured",
    "Mixed",
    "Moments",
    "MostProbable",
    "Population",
    "Rectified",
    "Schema",
    "ais",
    "anneal",
    "conditionals",
    "contrastive_loss",
    "couplings",
    "covariance",
    "energy",
    "entropy",
    "estimate_log_marginal",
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
    "ising",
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


def _rebuild(name: str, *arguments: object) -> object:
    """Returns a blank instance of the named class. Pickles call it, so it must never move."""
    cls = pickles.CLASSES[name]
    return cls.__new__(cls, *arguments)  # type: ignore[call-overload]
