"""Exact answers, each from one pass over the states of a layer."""

from jrbm._exact.graphs import Graph
from jrbm._exact.information import entropy, kl_divergence
from jrbm._exact.marginal import free_energy, hidden_mean, impute, log_likelihoods, log_marginal
from jrbm._exact.observables import covariance, expectation
from jrbm._exact.partition import log_partition, mean_features, moments
from jrbm._exact.prepare import choose_graph, count_terms
from jrbm._exact.states import MostProbable, most_probable, sample
