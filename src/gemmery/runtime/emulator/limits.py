"""Refuses the tensor maps and launches that the CUDA driver refuses."""

from __future__ import annotations

import struct

from gemmery.errors import DeviceError
from gemmery.kernels.launch import Launch
from gemmery.kernels.schema import TensorMap
from gemmery.kernels.target import HOPPER, Target

_MAP_FIELDS = struct.Struct("Q5Q5Q5H4B")
"""MapFields in native/copies.hpp."""


def _enforce(what: str, rules: dict[str, bool]) -> None:
    for rule, holds in rules.items():
        if not holds:
            raise DeviceError(f"the driver would refuse {what}: {rule}")


def encode_map(described: TensorMap, address: int) -> bytes:
    rank, line_bytes = len(described.extents), described.box[0] * described.dtype.size
    strides_fit = all(stride % 16 == 0 and 0 <= stride < 1 << 40 for stride in described.strides)
    swizzle_fits = described.swizzle == 0 or (described.swizzle in (32, 64, 128) and line_bytes <= described.swizzle)
    rules = {
        "its rank must be 1 to 5": 1 <= rank <= 5 and len(described.box) == len(described.strides) + 1 == rank,
        "its address must be a multiple of 16": address % 16 == 0,
        "each extent must be 1 to 2^32": all(1 <= extent <= 1 << 32 for extent in described.extents),
        "each stride must be a multiple of 16 below 2^40": strides_fit,
        "each side of its box must be 1 to 256": all(1 <= side <= 256 for side in described.box),
        "a line of its box must be a multiple of 16 bytes": line_bytes % 16 == 0,
        "its swizzle must be 32, 64 or 128 bytes, and hold a line": swizzle_fits,
    }
    _enforce(str(described), rules)
    extents, strides, box = (
        (*values, 0, 0, 0, 0)[:5] for values in (described.extents, (0, *described.strides), described.box)
    )
    return _MAP_FIELDS.pack(
        address, *extents, *strides, *box, rank, described.dtype.size, described.swizzle, described.rounds_to_tf32
    )


def check_launch(launch: Launch, target: Target) -> None:
    rules = {
        "a block has 1 to 1024 threads, and here whole warps": 1 <= launch.threads <= 1024 and launch.threads % 32 == 0,
        "a grid has 1 to 2^31 - 1 blocks": 1 <= launch.blocks < 1 << 31,
        f"a block has {target.shared_bytes} bytes of shared memory at most": launch.shared_bytes <= target.shared_bytes,
        "a cluster has 8 blocks at most, and needs sm_90": launch.cluster <= (8 if target.arch >= HOPPER else 1),
        "a grid is made of whole clusters": launch.blocks % launch.cluster == 0,
        "parameters total 32,764 bytes at most": len(launch.params.data) <= 32764,
    }
    _enforce(f"to launch {launch.source.name}", rules)
