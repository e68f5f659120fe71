"""From a problem to the kernel that should run it."""
