"""Holds the rewrites that bring a graph to the ops that have kernels. `compiler.pipeline` orders them."""
