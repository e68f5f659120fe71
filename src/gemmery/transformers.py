"""Importing this lets transformers' mixtures of experts take `experts_implementation="gemmery"`."""

import gemmery.torch.transformers_experts  # noqa: F401
