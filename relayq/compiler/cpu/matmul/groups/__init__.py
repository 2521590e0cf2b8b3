"""Dense layers whose input is in groups. Weights stay packed until they are in a register."""
