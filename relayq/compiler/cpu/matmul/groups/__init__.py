"""These dense layers are quantized in groups. Their weights stay packed until they are in a register."""
