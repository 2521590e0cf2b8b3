"""Spends `bits_per_weight`, a budget for the saved file, on the widths of the dense layers."""
