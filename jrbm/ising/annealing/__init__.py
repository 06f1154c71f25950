"""Annealing an Ising model of any size, for its thermodynamics or for its lowest states."""
