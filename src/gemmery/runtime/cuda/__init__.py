"""Runs kernels on an NVIDIA GPU, through the driver and NVRTC. Importing this starts no CUDA."""
