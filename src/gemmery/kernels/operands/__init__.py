"""How kernels read A and B: their types, scales and functions, their tiles, and the kernels that prepare them."""
