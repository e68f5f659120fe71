"""JAX arrays: eager, and under jit, every derivative, vmap and sharding."""
