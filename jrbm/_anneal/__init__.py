"""Estimates of log Z by annealing, and the verdict on them."""

from jrbm._anneal.ais import AISResult, ais
from jrbm._anneal.estimate import estimate_log_partition
from jrbm._anneal.verdict import Estimate
