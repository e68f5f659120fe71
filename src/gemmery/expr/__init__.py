"""Element-wise functions: their tracing, their ops, and the thread map that stores their results."""
