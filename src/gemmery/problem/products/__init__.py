"""The products. Each owns its rule for shapes, its NumPy reference, its derivative and its choice of scheduler."""
