"""Reads and writes models: Relay, Relax, ONNX, MXNet, and relayq's own files."""
