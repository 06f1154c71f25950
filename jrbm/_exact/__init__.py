"""Exact answers, each from one pass over the states of a layer."""

from jrbm._exact.answers import log_partition, moments, sample
from jrbm._exact.door import Sum, check_size
from jrbm._exact.holes import sum_out_holes
from jrbm._exact.marginal import impute, log_marginal
from jrbm._exact.sums import Options
