"""Makes and reads 4-bit weights. It is written once for NumPy, CuPy, JAX and PyTorch, on the arrays' own device."""
