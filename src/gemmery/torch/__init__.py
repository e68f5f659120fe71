"""PyTorch modules that run on gemmery's kernels. Importing this imports PyTorch."""

from gemmery.torch.gated import Experts, GatedMLP
from gemmery.torch.linear import Linear, QuantizedLinear, convert

__all__ = ["Experts", "GatedMLP", "Linear", "QuantizedLinear", "convert"]
