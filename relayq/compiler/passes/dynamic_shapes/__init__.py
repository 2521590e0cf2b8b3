"""Readies a graph with open dimensions for kernels that take them as arguments."""
