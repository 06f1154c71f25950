"""Ising models."""
