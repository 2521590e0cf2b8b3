"""Importers of other frameworks' models."""
