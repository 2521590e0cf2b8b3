"""Implements the public calls, by joining the quantizer, the compiler and the runtime."""
