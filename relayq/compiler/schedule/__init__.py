"""Decides where each tensor lies, and which kernel calls compute it."""
