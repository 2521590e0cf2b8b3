"""Writes dense layers in groups. All their kernels read one copy of the weights, and unpack it in registers."""
