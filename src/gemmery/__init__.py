"""Matrix products with their own GPU kernels, generated from Python and compiled at run time."""

from gemmery import blas, formats, ops, reduce
from gemmery.api.devices import device, memory_pool
from gemmery.api.plans import Plan, plan
from gemmery.api.precompiling import precompile
from gemmery.api.products import grouped_matmul, matmul, partitioned_matmul, ragged_matmul
from gemmery.api.quantizing import dequantize, quantize
from gemmery.api.tuning import tune
from gemmery.errors import ConfigError, DeviceError, DTypeError, GemmError, ShapeError
from gemmery.kernels.cache import cache_info
from gemmery.kernels.config import Config
from gemmery.kernels.epilogue.thread_map import ThreadMap, TileShape
from gemmery.kernels.schedulers.order import tile_order
from gemmery.problem.operands import Gathered, LowBit, Mapped, Scaled

__version__ = "0.1.0"

__all__ = [
    "Config",
    "ConfigError",
    "DTypeError",
    "DeviceError",
    "Gathered",
    "GemmError",
    "LowBit",
    "Mapped",
    "Plan",
    "Scaled",
    "ShapeError",
    "ThreadMap",
    "TileShape",
    "blas",
    "cache_info",
    "dequantize",
    "device",
    "formats",
    "grouped_matmul",
    "matmul",
    "memory_pool",
    "ops",
    "partitioned_matmul",
    "plan",
    "precompile",
    "quantize",
    "ragged_matmul",
    "reduce",
    "tile_order",
    "tune",
]
