"""The benchmark's suites. A workload makes its operands through `Arrays`, so it needs no framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import gemmery as gm
from gemmery.cli.problems import LAYOUTS, Size

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Arrays(Protocol):
    def normal(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def holding(self, values: Any) -> Any:
        """A NumPy array's values."""


@dataclass(frozen=True)
class Workload:
    name: str
    flops: float
    make: Callable[[Arrays], Arguments]
    peers: str = "dense"
    """Which of peers.py's sets it runs against."""
    product: Callable[..., Any] = gm.matmul


def _matrix(arrays: Arrays, shape: Sequence[int], dtype: str, order: str) -> Any:
    *batch, rows, columns = shape
    return (
        arrays.normal((*batch, rows, columns), dtype)
        if order == "t"
        else arrays.normal((*batch, columns, rows), dtype).mT
    )


def _pair(arrays: Arrays, size: Size, dtype: str, layout: str, batch: tuple[int, ...] = ()) -> tuple[Any, Any]:
    m, n, k = size
    return _matrix(arrays, (*batch, m, k), dtype, layout[0]), _matrix(arrays, (*batch, k, n), dtype, layout[1])


def dense(
    m: int, n: int, k: int, dtype: str, layout: str = "tn", batch: int = 0, peers: str = "dense", **keywords: Any
) -> Workload:
    size = Size(m, n, k)
    name = f"{f'{batch} of ' if batch else ''}{size} {keywords.get('precision', dtype)} {layout}"
    return Workload(
        name,
        size.flops * (batch or 1),
        lambda arrays: (_pair(arrays, size, dtype, layout, (batch,) * bool(batch)), keywords),
        peers,
    )


def grouped(count: int, largest: int, dtype: str) -> Workload:
    sizes = [
        Size(*map(int, size)) for size in 8 * np.random.default_rng(count).integers(3, largest // 8 + 1, (count, 3))
    ]
    flops = sum(size.flops for size in sizes)

    def make(arrays: Arrays) -> Arguments:
        return tuple(map(list, zip(*(_pair(arrays, size, dtype, "tt") for size in sizes), strict=True))), {}

    return Workload(
        f"{count} up to {largest} ({flops / 1e9:.1f} GFLOP) {dtype}", flops, make, "grouped", gm.grouped_matmul
    )


def experts(count: int, rows: int, n: int, k: int, gradient: bool = False) -> Workload:
    loads = np.cumsum(np.random.default_rng(count).uniform(0.2, 1.2, count))
    ends = np.rint(loads / loads[-1] * rows).astype(np.int32)

    def make(arrays: Arrays) -> Arguments:
        x = arrays.normal((rows, k), "bf16")
        pair = (
            (x.mT, arrays.normal((rows, n), "bf16")) if gradient else (x, _matrix(arrays, (count, k, n), "bf16", "n"))
        )
        return (*pair, arrays.holding(ends)), {}

    size = Size(rows, n, k)
    return Workload(
        f"{count} experts, {size}{', weight gradient' * gradient}", size.flops, make, "ragged", gm.ragged_matmul
    )


def fused(m: int, n: int, k: int, kind: str) -> Workload:
    size = Size(m, n, k)

    def make(arrays: Arrays) -> Arguments:
        x, w = _pair(arrays, size, "bf16", "tn")
        if kind == "swiglu":
            return (x, (w[:, : n // 2], w[:, n // 2 :])), {"epilogue": lambda gate, up: gm.ops.silu(gate) * up}
        bias = arrays.normal((n,), "bf16")
        if kind == "gelu":
            return (x, w), {"epilogue": lambda acc, bias: gm.ops.gelu_tanh(acc + bias), "args": (bias,)}
        return (x, w), {
            "epilogue": lambda acc, bias, residual: acc + bias + residual,
            "args": (bias, arrays.normal((m, n), "bf16")),
        }

    return Workload(f"{size} {kind}", size.flops, make, kind)


def scaled(m: int, n: int, k: int, grain: str) -> Workload:
    size = Size(m, n, k)
    shapes = {"tensor": ((), ()), "row": ((m, 1), (1, n)), "block": ((m, k // 128), (k // 128, n // 128))}[grain]
    # Block scales are column-major, as cuBLAS needs them.
    scales = [
        np.array(np.random.default_rng(0).uniform(0.5, 1.5, shape), np.float32, order="F" if grain == "block" else "C")
        for shape in shapes
    ]

    def make(arrays: Arrays) -> Arguments:
        return tuple(map(gm.Scaled, _pair(arrays, size, "e4m3", "tn"), map(arrays.holding, scales))), {}

    return Workload(f"{size} {grain} scales", size.flops, make, "scaled")


SUITES: dict[str, list[Workload]] = {
    "large": [
        dense(2048, 2048, 2048, "bf16"),
        *(dense(4096, 4096, 4096, "bf16", layout) for layout in LAYOUTS),
        *(
            dense(*size, "bf16")
            for size in ((8192, 8192, 8192), (8192, 8192, 512), (4096, 6144, 4096), (4096, 4096, 14336))
        ),
    ],
    "wave": [
        dense(m, n, 4096, "f16", layout)
        for m, n in ((2048, 3328), (2048, 1664), (1024, 1664), (1024, 832))
        for layout in LAYOUTS
    ],
    "decode": [
        dense(m, n, k, "bf16")
        for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
        for m in (1, 16, 128)
    ],
    "unaligned": [
        dense(m, n, k, "bf16", peers="unaligned")
        for m, n, k in (
            (4095, 4095, 4095),
            (4100, 4100, 4100),
            (4096, 50257, 768),
            (4096, 768, 50257),
            (1000, 1001, 1002),
        )
    ],
    "deep-k": [
        dense(*size, "f16") for size in ((128, 256, 88), (128, 256, 65536), (64, 64, 1048576), (512, 512, 32768))
    ],
    "batched": [
        dense(*size, "f16", batch=batch)
        for batch, size in (
            (10, (32, 64, 128)),
            (10000, (32, 64, 128)),
            (256, (512, 512, 64)),
            (64, (1024, 1024, 1024)),
        )
    ],
    "grouped": [*(grouped(24, 1024, dtype) for dtype in ("f16", "f32", "f64")), grouped(256, 528, "f16")],
    "moe": [
        experts(8, 8192, 14336, 4096),
        experts(128, 32768, 1536, 2048),
        experts(128, 32768, 1536, 2048, gradient=True),
        experts(128, 32768, 2048, 768),
        experts(128, 512, 1536, 2048),
        experts(32, 16384, 4096, 7168),
    ],
    "fused": [
        fused(*size, kind)
        for size in ((8192, 3072, 768), (4096, 16384, 4096))
        for kind in ("gelu", "residual", "swiglu")
    ],
    "fp8": [
        scaled(*size, grain)
        for size in ((4096, 4096, 4096), (8192, 8192, 8192), (16, 28672, 4096))
        for grain in ("tensor", "row", "block")
    ],
    "wide": [
        dense(4096, 4096, 4096, "f64"),
        dense(32, 64, 128, "f64", batch=4000),
        dense(4096, 4096, 4096, "f32"),
        *(dense(4096, 4096, 4096, "f32", layout, precision="tf32") for layout in ("tn", "tt", "nt")),
    ],
    "bf16x6": [dense(side, side, side, "f32", "tt", precision="bf16x6") for side in (4096, 8192)],
    "mma": [dense(4096, 4096, 4096, "bf16", config=gm.Config(mainloop="mma"))],
}
