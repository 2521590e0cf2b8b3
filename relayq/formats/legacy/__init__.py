"""Reads what earlier releases stored. This code is frozen."""
