"""Runs the very kernels that a GPU runs, on the CPU, and checks them as they go."""
