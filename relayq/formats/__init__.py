"""Reads and writes the files and module attributes that relayq stores. docs/formats.md describes them."""
