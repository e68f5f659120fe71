"""PyTorch's tensors, its autograd, its tracers and its sharding."""
