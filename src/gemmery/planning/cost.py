"""Estimates a kernel's time from a model of waves, tensor cores and memory. Nothing is timed at run time.

Times are in cycles of a nominal clock. tools/fit.py fitted the floats below to timings that
tools/sweep.py took on an H100 80GB HBM3, and they serve other GPUs as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmery.arithmetic import ceil_div
from gemmery.epilogue.program import OPS
from gemmery.planning.kernel import Kernel
from gemmery.planning.multistage import MultistageKernel
from gemmery.planning.shared_tile import BANK_ROW
from gemmery.planning.wgmma import WgmmaKernel
from gemmery.schedule.split import Split

CYCLES_PER_MICROSECOND = 1700

# Memory, in bytes a cycle.
MEMORY_RATE = 1740.0
L2_RATE = 7650.0
BLOCK_RATE = 153.0  # What one multiprocessor can take in.
BLOCK_MEMORY_RATE = 141.0  # And what it can draw from beyond the L2 cache.
MULTICAST_RATE = 89.8  # What it can send to the rest of its cluster.

# Once for each call.
LAUNCH = 2710.0
CLUSTER_LAUNCH = 144.0
FILL = 0.0127  # For each byte of the first stage.
DRAIN = 2.08  # Of the last epilogue, which nothing hides.
REDUCTION_LAUNCH = 2440.0
PARTIAL_RATE = 1070.0
STREAMED = 1.16  # Spans at unrelated places along K share less of the cache.

# Costs that partly hide behind each other are combined by a norm: 1 would add them, and infinity take the larger.
OVERLAP = 3.12
STEP_OVERLAP = 2.09
PINGPONG_OVERLAP = 2.69
MULTISTAGE_OVERLAP = 15.2
IDLE_GAIN = 0.13  # With few multiprocessors busy, each has more power and bandwidth.
IMBALANCE = 0.382  # Of the longest tile, where tiles differ.

# The wgmma mainloop. The first four are factors on the hardware's peak rates.
WGMMA = 0.766
PROMOTED = 1.63
LONE_PROMOTED = 2.26  # With no second warpgroup to fill the gaps.
SHARED = 0.362
STRADDLING = 1.75  # On loads whose lines do not start on a cache line.
SHORTEST_STEP = 191.0
PROMOTED_STEP = 74.6
LONE_STEP = 42.5  # Between steps, with no second warpgroup to fill the gap.
LATENCY = 561.0  # Of a load, which the stages ahead must cover.
THREAD_ACCESS = 46.1  # For each copy that a load thread makes.
TILE = 312.0
PINGPONG_EPILOGUE = 1.76  # One warpgroup takes longer than two, but hides behind the other's mainloop.

# The epilogue, for each element.
STORED_BYTE = 0.00533
MASKED_ACCESS = 0.142
EPILOGUE_STEP = 0.0226
ARGUMENT = 0.17

# The mma and simt mainloops: multiply-adds a cycle, for elements of one byte.
MMA_RATE = 5120.0
F64_MMA_RATE = 1180.0
SIMT_RATE = 442.0
MULTISTAGE_SHARED = 0.729
SIMT_SHARED = 4.77
MULTISTAGE_FEED_RATE = 68.3
MULTISTAGE_ACCESS = 10.1
MULTISTAGE_STEP = 85.1
MULTISTAGE_TILE = 2240.0


class Shape(NamedTuple):
    """So many `copies` of a matrix product."""

    m: int
    n: int
    k: int
    copies: float


class _Cycles(NamedTuple):
    step: float
    epilogue: float


def _combined(norm: float, *costs: float) -> float:
    return float(sum(cost**norm for cost in costs) ** (1 / norm))


def _accesses(kernel: Kernel, threads: int) -> float:
    """A thread's copies in one K step. Those that go through registers count four times."""
    copies = [(kernel.shared_tile(side), kernel.thread_copy(side)) for side in (0, 1)]
    return sum(
        tile.extent
        * tile.parts
        * tile.depth
        / copy.vector
        / threads
        * (1 if copy.asynchronous else 4)
        * max(1, 4 / copy.lanes)
        for tile, copy in copies
    )


def _epilogue(kernel: Kernel, rows: int) -> float:
    traits = kernel.traits
    each = sum(
        out.dtype.size * STORED_BYTE + (not traits.mapped_outs) * MASKED_ACCESS / out.vector for out in traits.outs
    )
    # The length of an op's source stands in for its cost, so that a user's op needs no figure.
    each += EPILOGUE_STEP * sum(len(OPS[op].cuda) // 16 + 1 for op, _ in traits.program.steps if op in OPS)
    each += ARGUMENT * sum(arg.rows_differ and arg.columns_differ for arg in traits.args)
    return rows * kernel.tile[1] * each


def _wgmma_cycles(kernel: WgmmaKernel, shape: Shape, busy: float) -> _Cycles:
    (m, n, k), rows = kernel.tile, min(kernel.tile[0], shape.m)
    instructions = m // 64 * k // kernel.instruction[2]
    promotion = 1 if not kernel.traits.promoted else PROMOTED if kernel.tile_groups > 1 else LONE_PROMOTED
    loaded = [
        size * min(1, extent / side) for size, extent, side in zip(kernel.tile_bytes, shape, (m, n), strict=False)
    ]
    shared = SHARED * (instructions * (16 + kernel.width / 4) + sum(loaded) / 256)
    if not kernel.shared_tile(1).k_major and n * kernel.traits.b.element.size % BANK_ROW:
        loaded[1] *= STRADDLING
    fetched = loaded[0] / kernel.cluster[1] + loaded[1] / kernel.cluster[0]
    feed = fetched / BLOCK_RATE if kernel.traits.mapped_operands else THREAD_ACCESS * _accesses(kernel, 128)
    multicast = sum(
        size / sharers for size, sharers in zip(loaded, reversed(kernel.cluster), strict=True) if sharers > 1
    )
    math = WGMMA * promotion * instructions * kernel.width / 2 + LONE_STEP * (kernel.tile_groups == 1)
    waits = SHORTEST_STEP + PROMOTED_STEP * kernel.traits.promoted, LATENCY / (kernel.stages - 1)
    step = _combined(STEP_OVERLAP, math, shared, feed, fetched * busy / L2_RATE, multicast / MULTICAST_RATE, *waits)
    return _Cycles(step, TILE + _epilogue(kernel, m if kernel.m_blocks == 1 else rows))


def _multistage_cycles(kernel: MultistageKernel, shape: Shape, sharing: float) -> _Cycles:
    """The multiprocessor's time for one block, where `sharing` blocks hide each other's waits."""
    (m, n, k), (warp_m, warp_n, _), size = kernel.tile, kernel.warp_tile, kernel.traits.a.element.size
    warps, products = kernel.threads // 32, kernel.traits.products
    rate = (SIMT_RATE if kernel.is_simt else F64_MMA_RATE if size == 8 else MMA_RATE) / size
    math = (m * n * k * products / rate + MULTISTAGE_ACCESS * _accesses(kernel, 128)) / min(1, warps * sharing / 4)
    fragments = warps * (warp_m + warp_n * products) * k * size * (SIMT_SHARED if kernel.is_simt else MULTISTAGE_SHARED)
    feed = kernel.stage_bytes / MULTISTAGE_FEED_RATE
    step = _combined(MULTISTAGE_OVERLAP, math, (fragments + kernel.stage_bytes) / 128, feed)
    return _Cycles(step + MULTISTAGE_STEP / sharing, (MULTISTAGE_TILE + _epilogue(kernel, min(m, shape.m))) / sharing)


def _waves(items: float, lanes: int) -> float:
    whole, rest = divmod(items, lanes)
    return whole + (rest > 0) * (1 - IDLE_GAIN * (1 - rest / lanes))


def estimate(kernel: Kernel, shapes: Sequence[Shape], split: Split | None = None) -> float:
    traits, lanes = kernel.traits, max(1, kernel.target.sms // kernel.cluster_size)
    counts = [kernel.tiles(shape.m, shape.n) * shape.copies for shape in shapes]
    items = sum(counts) + (split.spans - split.tiles if split else 0)
    busy = min(items, lanes) * kernel.cluster_size
    pingpong = isinstance(kernel, WgmmaKernel) and kernel.pingpong
    total = longest = traffic = 0.0
    once = LAUNCH + CLUSTER_LAUNCH * (kernel.cluster_size > 1)
    for shape, tiles in zip(shapes, counts, strict=True):
        if isinstance(kernel, WgmmaKernel):
            step, epilogue = _wgmma_cycles(kernel, shape, busy)
        else:
            assert isinstance(kernel, MultistageKernel)
            step, epilogue = _multistage_cycles(kernel, shape, min(kernel.resident_blocks, -(-items // lanes)))
        mainloop = ceil_div(shape.k, kernel.tile[2]) * step
        tile = _combined(PINGPONG_OVERLAP, mainloop, PINGPONG_EPILOGUE * epilogue) if pingpong else mainloop + epilogue
        if split:
            span = ceil_div(split.run_steps, split.run_spans) * step * (STREAMED if split.runs < split.tiles else 1)
            total = _waves(tiles - split.tiles, lanes) * tile + _waves(split.spans, lanes) * (span + epilogue)
            elements = (
                split.slots * kernel.cluster_size * min(kernel.tile[0], shape.m) * kernel.tile[1] * traits.products
            )
            once += REDUCTION_LAUNCH + elements * traits.sum.size / PARTIAL_RATE
        elif len(shapes) == 1:
            total = _waves(tiles, lanes) * tile
        else:
            total += tiles * tile / lanes
            longest = max(longest, tile)
        inputs = shape.k * (shape.m * traits.a.source.size + shape.n * traits.products * traits.b.source.size)
        traffic += shape.copies * (inputs + shape.m * shape.n * sum(out.dtype.size for out in traits.outs))
    compute = max(total + IMBALANCE * longest, longest) + pingpong * epilogue
    once += FILL * kernel.stage_bytes + DRAIN * _epilogue(kernel, min(kernel.tile[0], shapes[0].m))
    return once + _combined(OVERLAP, compute, traffic / MEMORY_RATE, traffic / busy / BLOCK_MEMORY_RATE)
