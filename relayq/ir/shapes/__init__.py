"""Arithmetic and requirements on dynamic dimensions."""
