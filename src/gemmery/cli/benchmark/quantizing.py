"""gm.quantize in every grain, beside the same rule in plain PyTorch, compiled. Each is timed in a graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import gemmery as gm
from gemmery.cli.benchmark.layers import Step, measure
from gemmery.cli.benchmark.run import OURS, Result

FORMAT = torch.float8_e4m3fn
LARGEST = torch.finfo(FORMAT).max
TURNS = 4
"""So many inputs take turns, so that none stays in the cache."""
FIXED_SCALE = 2.0**-6

Block = tuple[int | None, int | None] | None


def _plain(x: Any, block: Block, scale: float | None, with_transpose: bool) -> list[Any]:
    if scale is not None:
        return [(x.float() / scale).clamp(-LARGEST, LARGEST).to(FORMAT)]
    rows, columns = (side or extent for side, extent in zip(block or (None, None), x.shape, strict=True))
    blocks = x.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    # By a number, PyTorch would multiply with its reciprocal, and ties would then round differently.
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-30) / blocks.new_full((), LARGEST)
    found = [(blocks / scales).to(FORMAT).reshape(x.shape).contiguous(), scales]
    return found + _plain(x.T, block, None, False) if with_transpose else found


def _ours(x: Any, block: Block, scale: float | None, with_transpose: bool) -> list[Any]:
    if with_transpose:
        copies = gm.quantize(x, FORMAT, block=block, with_transpose=True)
        return [array for copy in copies for array in (copy.values, copy.scale)]
    own = gm.quantize(x, FORMAT, block=block, scale=scale)
    return [own.values] if scale else [own.values, own.scale]


def quantize(block: Block, scale: float | None = None, with_transpose: bool = False) -> Result:
    xs = torch.randn(TURNS, 8192, 4096, device="cuda", dtype=torch.bfloat16).unbind()
    torch.compiler.reset()  # One function has a limit on its recompilations.

    def step(function: Callable[..., list[Any]]) -> list[Any]:
        return [array for x in xs for array in function(x, block, scale, with_transpose)]

    functions = {"eager": _plain, "torch.compile": torch.compile(_plain, dynamic=False), OURS: _ours}
    steps: dict[str, Step] = {name: partial(step, function) for name, function in functions.items()}
    grain = "a fixed scale" if scale else f"block {block}" + ", with its transpose" * with_transpose
    return measure(f"quantize 8192x4096: {grain}", xs[0].numel(), steps, in_graph=True, calls=TURNS)


def gated(tokens: int = 8192, width: int = 4096, hidden: int = 14336) -> Result:
    """The sink, beside the same product with a separate gm.quantize of its result."""
    x, gate, up = (torch.randn(rows, width, device="cuda", dtype=torch.bfloat16) for rows in (tokens, hidden, hidden))
    product = partial(gm.matmul, x / width**0.5, (gate.T, up.T))

    def apart(dtype: str) -> list[Any]:
        return _ours(product(epilogue=lambda g, u: gm.ops.silu(g) * u, out_dtype=dtype), (1, 128), None, False)

    def fused() -> list[Any]:
        own = product(epilogue=lambda g, u: gm.quantize(gm.ops.silu(g) * u, FORMAT, block=(1, 128)))
        return [own.values, own.scale]

    steps: dict[str, Step] = {f"through {dtype}": partial(apart, dtype) for dtype in ("float32", "bfloat16")}
    name = f"quantised gate: {tokens} tokens, {width} wide, {hidden} hidden"
    return measure(name, 4 * tokens * width * hidden, steps | {OURS: fused}, in_graph=True)


CASES: list[Callable[[], Result]] = [
    *(partial(quantize, block) for block in (None, (1, None), (None, 1), (1, 128), (128, 1), (128, 128))),
    partial(quantize, None, FIXED_SCALE),
    *(partial(quantize, block, with_transpose=True) for block in ((1, 128), (128, 128))),
    gated,
]
