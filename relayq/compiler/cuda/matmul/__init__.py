"""Convolution, dense and matmul on a GPU."""
