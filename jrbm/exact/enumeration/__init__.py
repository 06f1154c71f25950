"""Sums over every state of one layer, taken a tile at a time."""
