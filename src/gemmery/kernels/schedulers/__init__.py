"""Schedulers, which hand tiles and ranges of K to the blocks. registry.py lists them."""
