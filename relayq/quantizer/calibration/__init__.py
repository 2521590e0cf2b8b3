"""Measures a float model on a dataset, and chooses grids and weights from what it saw."""
