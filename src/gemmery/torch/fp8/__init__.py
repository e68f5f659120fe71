"""`convert(train_in=...)`: layers that keep their parameters, and run their three products in block-scaled fp8."""
