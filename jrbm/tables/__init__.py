"""Data frames and text tables, and the schemas that turn them into a model's states."""
