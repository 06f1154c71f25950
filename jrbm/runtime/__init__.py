"""NumPy or JAX, compiling, loops, meshes and random numbers. Nothing here knows of RBMs."""
