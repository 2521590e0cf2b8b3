"""Holds the arithmetic and the requirements on dynamic dimensions."""
