"""The mainloop for 4-bit and 8-bit weights against 16-bit activations, which decodes them in registers."""
