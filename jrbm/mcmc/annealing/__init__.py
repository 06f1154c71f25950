"""The annealer and its diagnostics. Nothing here knows what kind of model it anneals."""
