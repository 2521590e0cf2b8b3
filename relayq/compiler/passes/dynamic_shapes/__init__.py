"""Readies a graph with dynamic dimensions for kernels that take them as arguments."""
