"""Rewrites of one problem into steps: packing into the workspace, and then a product. registry.py lists them."""
