"""The kinds of workload. A workload makes its operands through `Arrays`, so it needs no framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

import gemmery as gm
from gemmery.api.products import call_of
from gemmery.cli.problems import Size
from gemmery.interop import describe
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, LOW_BIT_FORMATS
from gemmery.problem.dtypes import BF16, dtype_of
from gemmery.problem.job import Job
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.runtime.call import Call
from gemmery.runtime.request import validate

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Arrays(Protocol):
    def normal(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def holding(self, values: Any) -> Any:
        """A NumPy array's values."""

    def quantized(self, shape: tuple[int, ...], format: str) -> Any:
        """A normal bf16 weight, by `quantize_weight`."""


def quantize_weight(weight: Any, format: str) -> Any:
    """int4 has groups of 128, and the 8-bit formats a scale for each row."""
    return gm.quantize(weight, format, block=None if format in LOW_BIT_FORMATS else (1, None))


@dataclass(frozen=True)
class Workload:
    name: str
    flops: float
    make: Callable[[Arrays], Arguments]
    peers: str = "dense"
    """Which of peers.py's sets it runs against."""
    product: Callable[..., Any] = gm.matmul

    def call(self, arguments: Arguments | None = None) -> Call:
        """By default on arrays that are good for planning only, and cost no memory."""
        operands, keywords = arguments or self.make(_Untouched())
        return call_of("bench", self.product, operands, keywords)

    def job(self, arguments: Arguments | None = None) -> Job:
        return validate(describe(self.call(arguments), "bench"))


class _Untouched:
    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, dtype_of(dtype, "dtype").numpy)

    def holding(self, values: Any) -> Any:
        return values

    def quantized(self, shape: tuple[int, ...], format: str) -> Any:
        *batch, rows, columns = shape
        if format not in LOW_BIT_FORMATS:
            return gm.Scaled(self.normal(shape, format), self.normal((*batch, rows, 1), "f32"))
        band = quantize_weight(np.zeros((BAND_ROWS, columns), BF16.numpy), format)
        return replace(
            band, data=self.normal((*batch, ceil_div(rows, BAND_ROWS), band.data.shape[-1]), "i8"), rows=rows
        )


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


def with_bias(plain: Workload, n: int, dtype: str) -> Workload:
    """A dense product of `n` columns, followed by a bias and relu."""

    def make(arrays: Arrays) -> Arguments:
        operands, keywords = plain.make(arrays)
        epilogue = {"epilogue": lambda acc, bias: gm.ops.relu(acc + bias), "args": (arrays.normal((n,), dtype),)}
        return operands, keywords | epilogue

    return Workload(f"{plain.name}, bias and relu", plain.flops, make, "biased")


def gram(m: int, k: int, dtype: str, batch: int = 0, layout: str = "t", **keywords: Any) -> Workload:
    """x @ x.T, whose FLOPs count as those of its lower triangle."""

    def make(arrays: Arrays) -> Arguments:
        x = _matrix(arrays, (*[batch] * bool(batch), m, k), dtype, layout)
        return (x, x.mT), keywords

    name = f"{f'{batch} of ' if batch else ''}{m}x{k} {dtype} {layout} by its transpose"
    return Workload(name, (batch or 1) * m * (m + 1) * k, make)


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


def _scales(arrays: Arrays, shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> Any:
    return arrays.holding(np.array(np.random.default_rng(0).uniform(0.5, 1.5, shape), np.float32, order=order))


def scaled(m: int, n: int, k: int, grain: str) -> Workload:
    """Block scales lie as cuBLAS needs them. A weight gradient has one for each 1x128 block of both operands."""
    size, blocks = Size(m, n, k), k // SCALE_BLOCK
    layouts: dict[str, tuple[Any, Any]] = {
        "tensor": (((),), ((),)),
        "row": (((m, 1),), ((1, n),)),
        "block": (((m, blocks), "F"), ((blocks, n // SCALE_BLOCK), "F")),
        "gradient": (((m, blocks), "F"), ((blocks, n),)),
    }

    def make(arrays: Arrays) -> Arguments:
        scales = (_scales(arrays, *layout) for layout in layouts[grain])
        return tuple(map(gm.Scaled, _pair(arrays, size, "e4m3", "tn"), scales)), {}

    return Workload(f"{size} {grain} scales", size.flops, make, "scaled")


def scaled_experts(count: int, each: int, n: int, k: int, gradient: bool = False) -> Workload:
    """With block scales, and about so many rows for each. For a weight gradient those are whole blocks."""
    sizes = np.random.default_rng(count).uniform(0.7, 1.3, count)
    unit = SCALE_BLOCK if gradient else 1
    ends = np.rint(np.cumsum(sizes) / sizes.sum() * count * each / unit).astype(np.int32) * unit
    size = Size(count * each, n, k)

    def operand(arrays: Arrays, shape: tuple[int, ...], grain: int = 1) -> Any:
        *batch, rows, columns = shape
        scales = _scales(arrays, (*batch, rows // grain, columns // SCALE_BLOCK), "F" if grain == 1 else "C")
        return gm.Scaled(arrays.normal(shape, "e4m3"), scales)

    def make(arrays: Arrays) -> Arguments:
        if gradient:
            return (operand(arrays, (n, size.m)), operand(arrays, (k, size.m)).mT, arrays.holding(ends)), {}
        return (operand(arrays, (size.m, k)), operand(arrays, (count, n, k), SCALE_BLOCK).mT, arrays.holding(ends)), {}

    name = f"{count} experts, {size} block scales{', weight gradient' * gradient}"
    return Workload(name, size.flops, make, "scaled ragged", gm.ragged_matmul)


def narrow_weights(m: int, n: int, k: int) -> Workload:
    def make(arrays: Arrays) -> Arguments:
        return (arrays.normal((m, k), "bf16"), arrays.normal((n, k), "e4m3").mT), {}

    return Workload(f"{Size(m, n, k)} bf16 by e4m3", Size(m, n, k).flops, make, "widened")


def quantized(m: int, n: int, k: int, format: str) -> Workload:
    def make(arrays: Arrays) -> Arguments:
        return (arrays.normal((m, k), "bf16"), arrays.quantized((n, k), format).T), {}

    return Workload(f"{Size(m, n, k)} bf16 by {format} weights", Size(m, n, k).flops, make, "quantized")


def with_keywords(plain: Workload, suffix: str, **more: Any) -> Workload:
    def make(arrays: Arrays) -> Arguments:
        operands, keywords = plain.make(arrays)
        return operands, keywords | more

    return replace(plain, name=f"{plain.name}, {suffix}", make=make)


def invariant(workload: Workload) -> Workload:
    return replace(with_keywords(workload, "invariant", batch_invariant=True), peers="default")
