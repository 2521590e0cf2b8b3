"""Holds the code generation that CPUs and GPUs share."""
