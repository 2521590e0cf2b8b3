"""Holds the rewrites that both the quantizer and the compiler use, and the code that runs a list of them."""
