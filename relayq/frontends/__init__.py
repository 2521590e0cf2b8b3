"""Imports other frameworks' models."""
