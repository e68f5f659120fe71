"""PyTorch's side of the benchmark: its arrays, its graphs, and the best that it offers for each workload.

A peer is made from a workload's arguments, and is a function that runs it once.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import time
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as functional

import gemmery as gm
from gemmery.cli.benchmark.workloads import quantize_weight
from gemmery.problem.arithmetic import round_up
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.runtime.cuda.timing import Method, Replay

Run = Callable[[], Any]


class TorchArrays:
    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        return torch.randn(shape, device="cuda").to(getattr(torch, dtype_of(dtype, "dtype").name))

    def holding(self, values: Any) -> Any:
        return torch.from_numpy(values).cuda()

    def quantized(self, shape: tuple[int, ...], format: str) -> Any:
        return quantize_weight(self.normal(shape, "bf16"), format)


def capture(runs: Sequence[Run]) -> Replay:
    """Results are kept until the end, so that each call writes memory of its own."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        runs[0]()  # Compiles, and lets cuBLAS take its workspace for this stream, which a capture must not own.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            _results = [run() for run in runs]
        finally:
            graph.capture_end()
    return Replay(graph.replay, len(runs), torch.cuda.current_stream().cuda_stream)


@cache
def _side_stream() -> Any:
    return torch.cuda.Stream()


def release_memory() -> None:
    gc.collect()  # A graph that is collected in the middle of a capture spoils that capture.
    torch.cuda.empty_cache()


def relative_error(ours: Any, theirs: Any) -> float:
    def flat(result: Any) -> Any:
        return torch.cat([part.reshape(-1) for part in result]) if isinstance(result, list) else result.reshape(-1)

    ours, theirs = flat(ours), flat(theirs)
    wide = torch.promote_types(ours.dtype, torch.float32) if ours.itemsize > 1 else torch.float32
    return float((ours.to(wide) - theirs.to(wide)).norm() / theirs.to(wide).norm().clamp(min=torch.finfo(wide).tiny))


def _cublas(a: Any, b: Any, precision: str | None = None, **_: Any) -> Run:
    def run() -> Any:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        return a @ b

    return run


def _biased(a: Any, b: Any, args: Sequence[Any], precision: str | None = None, **_: Any) -> Run:
    def run() -> Any:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        return torch._addmm_activation(*args, a, b) if a.ndim == 2 else torch.baddbmm(*args, a, b).relu_()

    return run


def _broadcast(a: Any, b: Any) -> Any:
    """As a multiplication and a sum, which torch.compile makes one kernel of."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide)[..., None] * b.to(wide)[..., None, :, :]).sum(-2).to(a.dtype)


def _compiled_broadcast(a: Any, b: Any) -> Run:
    def run() -> Any:
        with torch._dynamo.config.patch(recompile_limit=256):
            return _compiled("broadcast")(a, b)

    return run


def _scaled_mm(a: Any, b: Any) -> Run:
    return lambda: torch._scaled_mm(a.values, b.values, a.scale, b.scale, out_dtype=torch.bfloat16)


def _scaled_loop(a: Any, b: Any, ends: Any) -> Run:
    """Each group's rows are padded beforehand, as cuBLAS needs, and its result is left apart."""
    runs, counts = [], []
    for group, (first, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if b.values.ndim == 2:
            own, blocks = slice(first, end), slice(first // SCALE_BLOCK, end // SCALE_BLOCK)
            pair = gm.Scaled(a.values[:, own], a.scale[:, blocks]), gm.Scaled(b.values[own], b.scale[blocks])
        else:
            rows = torch.arange(first, first + round_up(end - first, 4), device="cuda").clamp(max=end - 1)
            values = a.values.view(torch.uint8)[rows].view(a.values.dtype)
            pair = gm.Scaled(values, a.scale.mT[:, rows].contiguous().mT), gm.Scaled(b.values[group], b.scale[group])
        runs.append(_scaled_mm(*pair))
        counts.append(None if b.values.ndim == 2 else end - first)
    return lambda: [run()[:count] for run, count in zip(runs, counts, strict=True)]


def _padded(a: Any, b: Any) -> Run:
    """For a row-major A and a column-major B."""
    (_, k), (_, n) = a.shape, b.shape

    def pad(matrix: Any, rows: int) -> Any:
        return functional.pad(matrix, (0, -k % 8, 0, rows)) if k % 8 or rows else matrix

    return lambda: (pad(a, 0) @ pad(b.mT, -n % 8).mT)[:, :n].contiguous()


def _ragged_loop(a: Any, b: Any, ends: Any) -> Run:
    spans = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))))

    def run() -> Any:
        out = a.new_empty((len(a), b.shape[-1]) if b.ndim == 3 else (len(spans), len(a), b.shape[-1]))
        for group, span in spans:
            if b.ndim == 3:
                torch.mm(a[span], b[group], out=out[span])
            else:
                torch.mm(a[:, span], b[span], out=out[group])
        return out

    return run


def _swiglu(x: Any, w: Any) -> Any:
    gate, up = (x @ w).chunk(2, dim=-1)
    return functional.silu(gate) * up


_EAGER: dict[str, Callable[..., Any]] = {
    "gelu": lambda x, w, bias: functional.gelu(torch.addmm(bias, x, w), approximate="tanh"),
    "residual": lambda x, w, bias, residual: torch.addmm(bias, x, w) + residual,
    "swiglu": _swiglu,
    "broadcast": _broadcast,
}


@cache
def _compiled(kind: str) -> Callable[..., Any]:
    compiled: Callable[..., Any] = torch.compile(_EAGER[kind], dynamic=False)
    return compiled


def _fused(function: Callable[[], Callable[..., Any]]) -> Callable[..., Run]:
    def make(x: Any, w: Any, epilogue: object, args: Sequence[Any] = ()) -> Run:
        w = torch.cat([half.mT for half in w]).mT if isinstance(w, tuple) else w
        return lambda: function()(x, w, *args)

    return make


_HUMMING = {
    "int4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def _humming(x: Any, w: gm.LowBit) -> Run:
    """It quantises the same values again, by its own rule."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(w.rows, w.columns, dict(_HUMMING[w.coding.format]), torch_dtype=x.dtype).cuda()
    layer.load_from_unquantized(gm.dequantize(w.T, x.dtype))
    layer.transform()
    config = get_heuristics_config(layer.humming_config, shape_m=len(x))  # Its default, without compiling every M's.
    return lambda: layer(x, tuning_config=config)


class CublasGrouped:
    """cublasGemmGroupedBatchedEx copies its tables from the host on each call, so only its kernels' time counts."""

    def __init__(self, sets: Sequence[tuple[Sequence[Any], Sequence[Any]]]) -> None:
        self._call = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}").cublasGemmGroupedBatchedEx
        self._sets = [self._arguments(a, b) for a, b in sets]

    @staticmethod
    def _arguments(a: Sequence[Any], b: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Row-major products, as the column-major Dᵀ = Bᵀ·Aᵀ. Also gives what must be kept alive."""
        d, count = [x.new_empty(len(x), y.shape[1]) for x, y in zip(a, b, strict=True)], len(a)
        kind, compute, real = {
            torch.float16: (2, 68, ctypes.c_float),
            torch.float32: (0, 68, ctypes.c_float),
            torch.float64: (1, 70, ctypes.c_double),
        }[a[0].dtype]
        tables = [torch.tensor([x.data_ptr() for x in column], device="cuda") for column in (b, a, d)]
        b_at, a_at, d_at = (ctypes.c_void_p(table.data_ptr()) for table in tables)
        m, n, k, zeros, ones = (
            (ctypes.c_int * count)(*values)
            for values in ([len(x) for x in a], [y.shape[1] for y in b], [len(y) for y in b], [0] * count, [1] * count)
        )
        alpha, beta = (real * count)(*ones), (real * count)(*zeros)
        arrays = [b_at, kind, n, a_at, kind, k, beta, d_at, kind, n]
        return [zeros, zeros, n, m, k, alpha, *arrays, count, ones, compute], [d, tables]

    def _run(self) -> None:
        for arguments, _ in self._sets:
            if status := self._call(ctypes.c_void_p(torch.cuda.current_blas_handle()), *arguments):
                raise RuntimeError(f"cublasGemmGroupedBatchedEx returned {status}")
        torch.cuda.synchronize()

    def measure(self, method: Method) -> float:
        time.sleep(method.rest)
        self._run()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            self._run()
        kernels = [
            e
            for e in profile.events()
            if e.device_type == torch.autograd.DeviceType.CUDA and not e.name.startswith("Mem")
        ]
        return float(sum(event.device_time for event in kernels)) / 1e6 / len(self._sets) or float("inf")


PEERS: dict[str, dict[str, Callable[..., Run]]] = {
    "dense": {"cuBLAS": _cublas},
    "widened": {"cuBLAS in bf16": lambda a, b: _cublas(a, b.to(a.dtype))},
    "quantized": {"cuBLAS in bf16": lambda a, b: _cublas(a, gm.dequantize(b.T, a.dtype).mT)},
    "default": {"gemmery's default": lambda a, b, **_: lambda: gm.matmul(a, b)},
    "unaligned": {"cuBLAS": _cublas, "padded cuBLAS": _padded},
    "grouped": {"cuBLAS loop": lambda a, b: lambda: [_cublas(x, y)() for x, y in zip(a, b, strict=True)]},
    "ragged": {"cuBLAS loop": _ragged_loop, "_grouped_mm": lambda a, b, ends: lambda: torch._grouped_mm(a, b, ends)},
    "gelu": {
        "cuBLASLt": _fused(lambda: lambda x, w, bias: torch._addmm_activation(bias, x, w, use_gelu=True)),
        "torch.compile": _fused(lambda: _compiled("gelu")),
    },
    "residual": {
        "cuBLASLt": _fused(lambda: _EAGER["residual"]),
        "torch.compile": _fused(lambda: _compiled("residual")),
    },
    "swiglu": {"eager": _fused(lambda: _swiglu), "torch.compile": _fused(lambda: _compiled("swiglu"))},
    "scaled": {"_scaled_mm": _scaled_mm},
    "scaled ragged": {"_scaled_mm loop": _scaled_loop},
    "int8": {"_int_mm": lambda a, b: lambda: torch._int_mm(a, b)},
    "biased": {"cuBLAS": _biased},
    "tiny": {"cuBLAS": _cublas, "torch.compile": _compiled_broadcast},
}


def peers_of(name: str, operands: Sequence[Any]) -> dict[str, Callable[..., Run]]:
    """With a specialist library, where that is installed."""
    b = operands[1]
    has_humming = isinstance(b, gm.LowBit) and b.coding.format in _HUMMING and find_spec("humming")
    return PEERS[name] | ({"Humming": _humming} if has_humming else {})
