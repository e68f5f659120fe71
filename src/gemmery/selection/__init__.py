"""From a problem to the kernel that should run it: candidates, their estimates, and tuning results."""
