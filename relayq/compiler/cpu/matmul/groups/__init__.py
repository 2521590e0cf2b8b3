"""Dense layers whose input is in groups. Weights of 4 bits stay two to a byte until they are in a register."""
