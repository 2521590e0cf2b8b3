"""Reads users' arrays and images."""
