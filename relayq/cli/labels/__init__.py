"""Reads label files."""
