"""Readers of users' arrays and images."""
