"""Gets relayq's kernels into TVM's own build: by `lower`, and unasked for a quantized module on a CPU."""
