"""The code generation that CPUs and GPUs share."""
