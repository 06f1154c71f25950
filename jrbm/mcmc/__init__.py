"""Markov chains: Gibbs sampling, annealing, and estimates of log Z."""
