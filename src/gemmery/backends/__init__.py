"""What runs a job: NumPy on the CPU, our kernels on a GPU, or the same kernels on the emulator."""
