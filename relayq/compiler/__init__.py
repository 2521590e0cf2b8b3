"""Turns a graph into kernels for a CPU or a GPU."""
