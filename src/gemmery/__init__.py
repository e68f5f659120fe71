"""Matrix products with their own GPU kernels, generated from Python and compiled at run time."""

from typing import TYPE_CHECKING

from gemmery import ops
from gemmery.api.products import grouped_matmul, matmul, partitioned_matmul, ragged_matmul
from gemmery.errors import ConfigError, DeviceError, DTypeError, GemmError, ShapeError
from gemmery.kernels.cache import cache_info
from gemmery.kernels.config import Config
from gemmery.kernels.schedulers.order import tile_order
from gemmery.lazy import LazyTable
from gemmery.problem.operands import Gathered, LowBit, Mapped, Scaled

if TYPE_CHECKING:
    from gemmery import blas, formats, reduce
    from gemmery.api.devices import device, memory_pool
    from gemmery.api.plans import Plan, plan
    from gemmery.api.precompiling import precompile
    from gemmery.api.quantizing import dequantize, quantize
    from gemmery.api.tuning import tune
    from gemmery.kernels.epilogue.thread_map import ThreadMap, TileShape
else:
    _AT_FIRST_USE = LazyTable(
        __name__,
        {
            "blas": "blas",
            "formats": "formats",
            "reduce": "reduce",
            "device": "api.devices:device",
            "memory_pool": "api.devices:memory_pool",
            "Plan": "api.plans:Plan",
            "plan": "api.plans:plan",
            "precompile": "api.precompiling:precompile",
            "dequantize": "api.quantizing:dequantize",
            "quantize": "api.quantizing:quantize",
            "tune": "api.tuning:tune",
            "ThreadMap": "kernels.epilogue.thread_map:ThreadMap",
            "TileShape": "kernels.epilogue.thread_map:TileShape",
        },
    )

    def __getattr__(name: str) -> object:
        if name not in _AT_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, _AT_FIRST_USE[name])

    def __dir__() -> list[str]:
        return sorted({*globals(), *_AT_FIRST_USE})


__version__ = "0.2.0"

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
