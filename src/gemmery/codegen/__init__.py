"""From a chosen kernel to source text and launches, for any back end that runs kernels."""
