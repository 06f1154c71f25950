"""The inverse Ising problem: couplings and fields from rows of spins."""
