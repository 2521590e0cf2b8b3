"""Measures a quantized model against its float original, reports where the error is, and recovers accuracy."""
