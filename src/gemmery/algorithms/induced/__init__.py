"""Algorithms that make one problem of products of other operands: complex from real, and wide from narrow.

Each writes a Recipe of helper kernels and of products, which any mainloop may run.
"""
