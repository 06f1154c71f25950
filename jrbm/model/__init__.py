"""The `RBM` type, its energies and conditionals, and the checks of models and data."""
