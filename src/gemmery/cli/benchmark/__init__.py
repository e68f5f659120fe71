"""Workloads, their peers, and the method that times them."""
