"""Estimates a kernel's time from a model of waves, tensor cores and memory. Nothing is timed at run time.

Times are in cycles of an H100 at about 1.7 GHz. The constants were fitted there, to the timings
that tools/sweep.py takes, and serve other GPUs as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmery.arithmetic import ceil_div
from gemmery.planning.kernel import Kernel
from gemmery.planning.multistage import MultistageKernel
from gemmery.planning.wgmma import WgmmaKernel
from gemmery.schedule.split import Split

CYCLES_PER_MICROSECOND = 1700

MEMORY_BYTES_PER_CYCLE = 1700.0
L2_BYTES_PER_CYCLE = 5000.0
BLOCK_BYTES_PER_CYCLE = 60.0
"""What one multiprocessor can take in."""
LAUNCH = 3500.0
CLUSTER_LAUNCH = 500.0
STEP = 30.0
TILE = 400.0
STORE_PER_BYTE = 0.02
MASKED_STORE_PER_ACCESS = 0.08
REDUCTION_LAUNCH = 3000.0
PARTIAL_BYTES_PER_CYCLE = 1200.0
OVERLAP = 6.0
"""The norm that combines costs which mostly, but not wholly, hide behind each other."""

MULTISTAGE_STEP = 60.0
MULTISTAGE_TILE = 2500.0
MULTISTAGE_OVERLAP = 2.0


class Shape(NamedTuple):
    """`count` matrices that are alike."""

    m: int
    n: int
    k: int
    count: float  # type: ignore[assignment]


def _combined(norm: float, *costs: float) -> float:
    return float(sum(cost**norm for cost in costs) ** (1 / norm))


def _wgmma_cycles(kernel: WgmmaKernel, shape: Shape, busy: float) -> tuple[float, float]:
    m, n, k = kernel.tile
    instructions = m // 64 * k // kernel.instruction[2]
    math = instructions * kernel.width / 2
    shared = instructions * (16 + kernel.width / 4) + kernel.stage_bytes / 256
    a_bytes, b_bytes = kernel.tile_bytes
    fetched = a_bytes * min(1, shape.m / m) / kernel.cluster[1] + b_bytes / kernel.cluster[0]
    feed = max(fetched * busy / L2_BYTES_PER_CYCLE, kernel.stage_bytes / BLOCK_BYTES_PER_CYCLE)
    step = _combined(OVERLAP, math, shared, feed) + STEP
    store = TILE
    for out in kernel.traits.outs:
        store += (
            min(m, shape.m)
            * n
            * (out.dtype.size * STORE_PER_BYTE + (not kernel.traits.mapped_outs) * MASKED_STORE_PER_ACCESS / out.vector)
        )
    return step, store


def _multistage_cycles(kernel: MultistageKernel, busy: float, sharing: float) -> tuple[float, float]:
    """The multiprocessor's time for one block, where `sharing` blocks hide each other's waits."""
    (m, n, k), (warp_m, warp_n, _), size = kernel.tile, kernel.warp_tile, kernel.traits.a.element.size
    warps = kernel.threads // 32
    rate = (512 if kernel.is_simt else 1024 if size == 8 else 5120) / size  # Multiply-adds in a cycle.
    math = m * n * k * kernel.traits.products / rate / min(1, warps * sharing / 4)
    shared = (
        warps * (warp_m + warp_n * kernel.traits.products) * k * size * (4 if kernel.is_simt else 1)
        + kernel.stage_bytes
    ) / 128
    feed = kernel.stage_bytes * max(busy / L2_BYTES_PER_CYCLE, 1 / BLOCK_BYTES_PER_CYCLE)
    step = _combined(MULTISTAGE_OVERLAP, math, shared, feed) + MULTISTAGE_STEP / sharing
    return step, (MULTISTAGE_TILE + m * n * kernel.traits.sum.size * STORE_PER_BYTE) / sharing


def estimate(kernel: Kernel, shapes: Sequence[Shape], split: Split | None = None) -> float:
    traits, lanes = kernel.traits, max(1, kernel.target.sms // kernel.cluster_size)
    counts = [kernel.tiles(shape.m, shape.n) * shape.count for shape in shapes]
    items = sum(counts) + (split.spans - split.tiles if split else 0)
    busy = min(items, lanes) * kernel.cluster_size
    total = longest = traffic = partials = 0.0
    for shape, tiles in zip(shapes, counts, strict=True):
        if isinstance(kernel, WgmmaKernel):
            step, store = _wgmma_cycles(kernel, shape, busy)
        else:
            assert isinstance(kernel, MultistageKernel)
            step, store = _multistage_cycles(kernel, busy, min(kernel.resident_blocks, -(-items // lanes)))
        mainloop = ceil_div(shape.k, kernel.tile[2]) * step
        pingpong = isinstance(kernel, WgmmaKernel) and kernel.pingpong
        tile = _combined(OVERLAP, mainloop, mainloop / 2 + store) if pingpong else mainloop + store
        if split:
            whole_waves, span_waves = -(-(tiles - split.tiles) // lanes), ceil_div(split.spans, lanes)
            total = whole_waves * tile + span_waves * (ceil_div(split.run_steps, split.run_spans) * step + store)
            rows = min(kernel.tile[0], shape.m) * kernel.cluster_size
            partials = (
                REDUCTION_LAUNCH
                + split.slots * rows * kernel.tile[1] * traits.products * traits.sum.size / PARTIAL_BYTES_PER_CYCLE
            )
        elif len(shapes) == 1:
            total = -(-tiles // lanes) * tile
        else:
            total += tiles * tile / lanes
            longest = max(longest, tile)
        tail = 2 * store if pingpong else 0
        inputs = shape.k * (shape.m * traits.a.source.size + shape.n * traits.products * traits.b.source.size)
        traffic += shape.count * (inputs + shape.m * shape.n * sum(out.dtype.size for out in traits.outs))
    compute = max(total + longest / 3, longest) + tail
    launch = LAUNCH + CLUSTER_LAUNCH * (kernel.cluster_size > 1)
    return launch + _combined(OVERLAP, compute, traffic / MEMORY_BYTES_PER_CYCLE) + partials
