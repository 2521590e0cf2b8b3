"""Imports MXNet and Gluon models."""
