"""Writes a quantized graph as ONNX, in the form that other runtimes fuse into their int8 kernels."""
