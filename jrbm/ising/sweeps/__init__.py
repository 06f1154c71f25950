"""Sweeps of an Ising model: each spin in turn may flip, in many chains side by side.

The chains' spins are ±1 in one array of int8, shaped `(spins, chains)`. So the work on one spin is
the same short vector operation for all chains, and its neighbours are whole rows.
"""
