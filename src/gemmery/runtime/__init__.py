"""A call's way from its arguments to a launch (pipeline.py), and the back ends: a GPU, the emulator and NumPy."""
