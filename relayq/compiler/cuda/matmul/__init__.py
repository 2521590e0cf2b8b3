"""These modules write convolution, dense and matmul for a GPU."""
