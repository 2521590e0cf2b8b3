"""The checks that a compiled model makes of its data as it runs. They are ordinary ops, so every device has them."""
