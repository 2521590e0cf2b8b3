"""Measures a float model on a dataset, and chooses quantization parameters and weights from what it saw."""
