"""The public calls. Only here do the quantizer, the compiler and the runtime meet."""
