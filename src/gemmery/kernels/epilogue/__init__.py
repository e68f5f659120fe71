"""From accumulators to memory: the element-wise program, the stores, the sinks, and the sum of split tiles."""
