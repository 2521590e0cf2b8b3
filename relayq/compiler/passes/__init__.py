"""Rewrites that bring a graph to the ops that have kernels. `compiler.pipeline` gives their order."""
