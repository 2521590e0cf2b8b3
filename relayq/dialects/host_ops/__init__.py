"""Builds the ops of `ir.ops.host` and what is composed of them, and converts them from and to a dialect's ops."""
