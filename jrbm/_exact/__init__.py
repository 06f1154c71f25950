"""Exact answers, each from one pass over the states of a layer."""

from jrbm._exact.answers import log_partition, moments
from jrbm._exact.door import Sum, choose_graph, count_terms
from jrbm._exact.graphs import Graph
from jrbm._exact.holes import sum_out_holes
from jrbm._exact.information import entropy, kl_divergence
from jrbm._exact.marginal import hidden_mean_given, impute, log_marginal
from jrbm._exact.observables import covariance, expectation
from jrbm._exact.states import MostProbable, most_probable, sample
from jrbm._exact.sums import Options
