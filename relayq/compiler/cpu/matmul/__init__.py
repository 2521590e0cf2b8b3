"""Convolution, dense and matmul on a CPU."""
