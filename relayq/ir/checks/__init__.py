"""Defines the checks that a compiled model makes of its data. They are ordinary ops, so every device has them."""
