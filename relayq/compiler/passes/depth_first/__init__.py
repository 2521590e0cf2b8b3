"""Implements depth-first tiling: neighbouring layers run together on tiles of rows that fit a core's cache."""
