"""Runs and times compiled programs. Nothing here compiles."""
