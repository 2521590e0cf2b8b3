"""The CUDA back end writes a graph's kernels, and the host code that launches them."""
