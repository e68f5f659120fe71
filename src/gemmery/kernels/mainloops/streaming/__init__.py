"""The streaming mainloop, for products that memory bounds: thin ones, and batches of tiny ones."""
