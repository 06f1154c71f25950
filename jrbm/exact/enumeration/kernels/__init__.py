"""The arithmetic of one tile, with a fast form for each kind of unit."""
