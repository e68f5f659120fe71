"""The kernels of problem/routines.py, each with its NumPy form. registry.py lists them."""
