"""PyTorch modules that run on gemmery's kernels. Importing this imports PyTorch."""

from gemmery.torch.conversion import convert
from gemmery.torch.coverage import summary
from gemmery.torch.gated import Experts, GatedMLP
from gemmery.torch.linear import Linear
from gemmery.torch.loss import linear_cross_entropy
from gemmery.torch.quantized import QuantizedLinear

__all__ = ["Experts", "GatedMLP", "Linear", "QuantizedLinear", "convert", "linear_cross_entropy", "summary"]
