"""Writes models that run with neither relayq nor TVM."""
