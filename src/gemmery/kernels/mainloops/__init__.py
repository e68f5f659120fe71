"""Mainloops, which load tiles of A and B and multiply them. registry.py lists them."""
