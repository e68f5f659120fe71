"""Kernels as columns of numbers, so that the cost model can judge them all at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from gemmery.epilogue.program import OPS
from gemmery.planning.kernel import Kernel
from gemmery.planning.multistage import MultistageKernel
from gemmery.planning.shared_tile import BANK_ROW
from gemmery.planning.traits import Traits
from gemmery.planning.wgmma import BLOCK_ROWS, WARPGROUP, WgmmaKernel

SPLIT_REGISTERS = 20
"""What the scheduler of split tiles takes beyond the dense one."""


class Features(SimpleNamespace):
    """Each is an array whose first axis is the kernel. It has three more, of one entry, to broadcast along."""

    def of_kernels(self, indices: Sequence[int]) -> Features:
        return Features(**{name: column[list(indices)] for name, column in vars(self).items()})


def features_of(kernels: Sequence[Kernel]) -> Features:
    """Of kernels that share their mainloop and their traits."""
    shared = _of_traits(kernels[0].traits)
    keys = [(kernel.tile, kernel.warps, getattr(kernel, "pingpong", False)) for kernel in kernels]
    of_tile = {key: shared | _of_tile(kernel) for key, kernel in dict(zip(keys, kernels, strict=True)).items()}
    rows = [of_tile[key] | _of_cluster(kernel) for key, kernel in zip(keys, kernels, strict=True)]
    table = np.array([list(row.values()) for row in rows], np.float64)
    return Features(**{name: column.reshape(-1, 1, 1, 1) for name, column in zip(rows[0], table.T.copy(), strict=True)})


def _of_traits(traits: Traits) -> dict[str, float]:
    by_engine = traits.mapped_outs or traits.turned_outs
    return {
        "a_size": traits.a.source.size,
        "b_size": traits.b.source.size * traits.products,
        "out_size": sum(out.dtype.size for out in traits.outs),
        "sum_size": traits.sum.size * traits.products,
        "promoted": traits.promoted,
        "block_scaled": traits.block_scaled,
        "ragged": traits.scheduler == "ragged_rows",
        "turned": traits.turned_outs,
        "masked_stores": 0 if by_engine else sum(1 / out.vector for out in traits.outs),
        # The length of an op's source stands in for its cost, so that a user's op needs no figure.
        "epilogue_steps": sum(len(OPS[op].cuda) // 16 + 1 for op in _steps_of_each_element(traits)),
        "full_arguments": sum(arg.is_full for arg in traits.args),
    }


def _steps_of_each_element(traits: Traits) -> list[str]:
    """The ops that the compiler cannot share along a row or a column."""
    inputs = [*range(traits.products), *(traits.products + i for i, arg in enumerate(traits.args) if arg.is_full)]
    steps = zip(traits.program.steps, traits.program.reached_from(inputs), strict=True)
    return [op for (op, _), reached in steps if reached and op in OPS]


def _of_cluster(kernel: Kernel) -> dict[str, float]:
    m, n = kernel.cluster
    return {"cluster_m": m, "cluster_n": n, "clusters": kernel.resident_clusters, "band": kernel.band}


def _of_tile(kernel: Kernel) -> dict[str, float]:
    may_split = kernel.traits.scheduler == "dense" and not kernel.traits.turned_outs
    common = {
        **dict(zip(("m", "n", "k"), kernel.tile, strict=True)),
        **dict(zip(("a_bytes", "b_bytes"), kernel.tile_bytes, strict=True)),
        "stages": kernel.stages,
        "resident": kernel.resident_blocks,
        "may_split": may_split and kernel.spare_registers >= SPLIT_REGISTERS,
    }
    if isinstance(kernel, WgmmaKernel):
        return common | _of_wgmma(kernel)
    assert isinstance(kernel, MultistageKernel)
    return common | _of_multistage(kernel)


def _of_wgmma(kernel: WgmmaKernel) -> dict[str, float]:
    b = kernel.shared_tile(1)
    return {
        "wgmma": True,
        "width": kernel.width,
        "instructions": kernel.tile[0] // BLOCK_ROWS * kernel.tile[2] // kernel.instruction[2],
        "lone": kernel.tile_groups == 1,
        "pingpong": kernel.pingpong,
        "a_in_registers": kernel.a_in_registers,
        "b_alignment": BANK_ROW if b.k_major else math.gcd(BANK_ROW, b.extent * b.element.size),
        "remnant": kernel.tma_stores
        and not kernel.traits.turned_outs
        and kernel.tile[1] % kernel.piece / kernel.tile[1],
        "crowds": not kernel.leaves_room,
        "copies": 0 if kernel.traits.mapped_operands else _copies(kernel),
    }


def _of_multistage(kernel: MultistageKernel) -> dict[str, float]:
    traits, (m, n, k), (warp_m, warp_n, warp_k) = kernel.traits, kernel.tile, kernel.warp_tile
    size, warps = traits.a.element.size, kernel.threads // 32
    fragments = warps * (warp_m + warp_n * traits.products) * warp_k
    return {
        "wgmma": False,
        "pingpong": False,
        "crowds": True,
        "warps_k": kernel.warps[2],
        "simt": kernel.is_simt,
        "wide": size == 8,
        "depth": kernel.instruction.shape[2],
        "warps": warps,
        "math": m * n * k * traits.products * size,
        "fragment_bytes": fragments * size,
        "rounded": fragments * traits.tf32,
        "widened": (traits.b.element is not traits.a.element) * warps * warp_n * warp_k * traits.products,
        "copies": _copies(kernel),
        "synchronous": not kernel.copies_asynchronously,
    }


def _copies(kernel: Kernel) -> float:
    """A warpgroup's accesses in one K step. Those that go through registers count four times."""
    total = 0.0
    for side in (0, 1):
        tile, copy = kernel.shared_tile(side), kernel.thread_copy(side)
        accesses = tile.extent * tile.parts * tile.depth / copy.vector / WARPGROUP
        total += accesses * (1 if copy.asynchronous else 4) * max(1, 4 / copy.lanes)
    return total
