"""Exact answers: the solvers, and the questions that they answer."""
