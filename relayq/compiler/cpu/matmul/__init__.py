"""Convolution, dense and matmul are matrix products. `driver.py` writes the loops that all their kinds share."""
