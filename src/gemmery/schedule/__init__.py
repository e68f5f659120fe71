"""The host side of the schedulers: tile order, cuts along K, and group tables."""
