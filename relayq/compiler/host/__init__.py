"""Writes the kernels of the ops that run on the CPU whatever the device, as functions that take whole tensors."""
