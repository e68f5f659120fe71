"""The source of a product's kernel, and of the kernel that adds up its partial sums.

Each is a scheduler, a mainloop and an epilogue from kernels/, after the constants that they share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gemmery.arithmetic import ceil_div
from gemmery.codegen.assembly import mma_macros, wgmma_macros
from gemmery.codegen.functor import Functions, epilogue_definitions
from gemmery.codegen.launch import Launch
from gemmery.codegen.operands import accumulator_struct, fragment_members, operand_struct
from gemmery.codegen.parameters import params_struct
from gemmery.codegen.source import Definitions, Source, define, define_struct
from gemmery.planning.kernel import Kernel
from gemmery.planning.multistage import STAGING_PADDING, MultistageKernel
from gemmery.planning.wgmma import BARRIER_BYTES, WgmmaKernel
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.problem.view import WIDEST_ACCESS

REDUCE_THREADS = 128
SEARCHING_WAVES = 2

_SCHEDULER_PARTS = {
    "dense": ("dense",),
    "split": ("spans", "split"),
    "ragged_rows": ("search", "ends", "ragged_rows"),
    "sliced": ("ends", "sliced"),
    "grouped": ("search", "grouped"),
}
_LOADING = ("mainloops/copy.cuh", "mainloops/operands.cuh", "mainloops/promote.cuh")
_WINDOW = ("epilogue/window.cuh", "epilogue/partials.cuh")


def _k_alignment(kernel: Kernel) -> int:
    """Where a slice of K starts anywhere, its later steps must not straddle a scale, or misalign a tensor map."""
    traits = kernel.traits
    if traits.scheduler != "sliced":
        return 1
    if traits.block_scaled:
        return kernel.tile[2]
    along_k = isinstance(kernel, WgmmaKernel) and (traits.a.k_major or traits.b.k_major)
    return WIDEST_ACCESS // traits.a.element.size if along_k else 1


def _tiling(kernel: Kernel) -> Definitions:
    traits = kernel.traits
    return {
        **dict(zip(("TILE_M", "TILE_N", "TILE_K"), kernel.tile, strict=True)),
        **dict(zip(("CLUSTER_M", "CLUSTER_N"), kernel.cluster, strict=True)),
        "K_ALIGNMENT": _k_alignment(kernel),
        "BATCH_RANK": traits.batch_rank,
        "PRODUCTS": traits.products,
        "Sum": traits.sum,
        "Compute": traits.compute,
        "Number": traits.epilogue_types.numbers,
    }


def _columns_per_scale(kernel: Kernel, warp_columns: int, thread_columns: int) -> int:
    """How many of a thread's columns in a row are sure to share one of B's scales."""
    shared = math.gcd(warp_columns, kernel.traits.b.grain)
    return max(1, thread_columns * shared // warp_columns)


def _wgmma_constants(kernel: WgmmaKernel) -> Definitions:
    staging = kernel.stages * kernel.stage_bytes
    return {
        "Accumulator": kernel.traits.sum,
        "INSTRUCTION_K": kernel.instruction[2],
        "M_BLOCKS": kernel.m_blocks,
        "COLUMNS_PER_SCALE": _columns_per_scale(kernel, kernel.tile[1], kernel.tile[1] // 4),
        "A_IN_REGISTERS": kernel.a_in_registers,
        "PINGPONG": kernel.pingpong,
        "TILE_WARPS": 4 * kernel.tile_groups,
        "TMA_LOADS": kernel.traits.mapped_operands,
        "THREAD_LOADS": kernel.thread_loads,
        "LOAD_WARPS": 4 if kernel.thread_loads or kernel.traits.block_scaled else 2,
        "LOAD_REGISTERS": kernel.registers[0],
        "MATH_REGISTERS": kernel.registers[1],
        "TMA_STORES": kernel.tma_stores,
        "RAGGED_ROWS": kernel.traits.scheduler == "ragged_rows",
        "TURNED_STORES": kernel.traits.turned_outs,
        "PREFETCHES": kernel.can_prefetch,
        "PIECE": kernel.piece,
        "BUFFERS": kernel.buffers,
        "BUFFER_BYTES": kernel.buffer_bytes,
        "STAGING_OFFSET": staging,
        "BARRIERS_OFFSET": staging + kernel.staging_bytes,
        "SCALES_OFFSET": staging + kernel.staging_bytes + BARRIER_BYTES,
        "SCALE_BYTES": kernel.scale_bytes,
        "SCALE_SPAN": kernel.scale_span,
    }


def _multistage_constants(kernel: MultistageKernel) -> Definitions:
    fragment, warp_n = kernel.instruction.c, kernel.warp_tile[1]
    thread_columns = (
        len({fragment.element(0, value)[1] for value in range(fragment.values)}) * warp_n // fragment.extent[1]
    )
    return {
        "Accumulator": kernel.instruction.accumulator,
        **dict(zip(("WARPS_M", "WARPS_N", "WARPS_K"), kernel.warps, strict=True)),
        "INSTRUCTION_K": kernel.instruction.span[2],
        "COLUMNS_PER_SCALE": _columns_per_scale(kernel, warp_n, thread_columns),
        "TF32": kernel.traits.tf32,
        "STAGING_PITCH": kernel.tile[1] + STAGING_PADDING,
    }


def _thread_map_struct(kernel: MultistageKernel) -> str:
    thread_map = kernel.thread_map
    return define_struct(
        "struct Map",
        {
            "STEPS": thread_map.count.row,
            "STEP_ROWS": thread_map.shape.row,
            "WARPS_PER_GROUP": thread_map.warps_per_group,
            "VECTOR": thread_map.elements_per_access,
            "ACCESS_WIDTH": thread_map.access_width,
            "ACCESS_ROWS": thread_map.access_rows,
            "ROW_ITERATIONS": thread_map.iterations.row,
            "COLUMN_ITERATIONS": thread_map.iterations.column,
        },
    )


def kernel_name(kernel: Kernel) -> str:
    traits = kernel.traits
    layout = ("t" if traits.a.k_major else "n") + ("n" if traits.b.k_major else "t")
    tile = "x".join(map(str, kernel.tile))
    return f"gemmery_{kernel.config.mainloop}_{traits.a.element.short}_{layout}_{tile}_{traits.scheduler}"


@lru_cache(maxsize=1024)
def product_source(kernel: Kernel) -> Source:
    traits, functions = kernel.traits, Functions()
    if isinstance(kernel, WgmmaKernel):
        constants, macros, structs = _wgmma_constants(kernel), wgmma_macros(kernel), []
        mainloop, store, entry = ["ring", "wgmma_scales", "wgmma_load", "wgmma_math"], "fragment_store", "wgmma"
    else:
        assert isinstance(kernel, MultistageKernel)
        constants, macros = _multistage_constants(kernel), {} if kernel.is_simt else mma_macros(kernel.instruction)
        structs = [accumulator_struct(kernel), _thread_map_struct(kernel)]
        mainloop = ["fragments", "simt" if kernel.is_simt else "mma", "multistage"]
        store, entry = "mapped_store", "multistage"
    for index, (name, load) in enumerate((("A", traits.a), ("B", traits.b))):
        more, methods = fragment_members(kernel, index) if isinstance(kernel, MultistageKernel) else ({}, ())
        more = {"OFFSET": index * kernel.tile_bytes[0], **more}
        structs.append(
            operand_struct(name, load, kernel.shared_tile(index), kernel.thread_copy(index), functions, more, methods)
        )
    structs.append(epilogue_definitions(traits, functions))
    common = {
        "THREADS": kernel.threads,
        "RESIDENT_BLOCKS": kernel.resident_blocks,
        "STAGES": kernel.stages,
        "STAGE_BYTES": kernel.stage_bytes,
        "PROMOTED": traits.promoted,
        "SPLITS": traits.scheduler == "split",
        "SCALE_BLOCK": SCALE_BLOCK,
    }
    parts = [
        "work.cuh",
        *(f"schedulers/{part}.cuh" for part in ("order", *_SCHEDULER_PARTS[traits.scheduler])),
        *_LOADING,
        *(f"mainloops/{part}.cuh" for part in mainloop),
        *_WINDOW,
        f"epilogue/{store}.cuh",
        f"{entry}.cuh",
    ]
    generated = [define({**_tiling(kernel), **common, **constants}), functions.ops(), *structs]
    return Source.assemble(
        kernel_name(kernel), params_struct(traits, isinstance(kernel, WgmmaKernel)), generated, parts, macros
    )


@lru_cache(maxsize=1024)
def reduce_source(kernel: Kernel) -> Source:
    functions = Functions()
    epilogue = epilogue_definitions(kernel.traits, functions)
    any_tile = dict.fromkeys(("TILE_M", "TILE_N", "TILE_K", "CLUSTER_M", "CLUSTER_N"), 1)
    constants = {**_tiling(kernel), **any_tile, "THREADS": REDUCE_THREADS, "RESIDENT_BLOCKS": 4}
    parts = ["work.cuh", "schedulers/order.cuh", "schedulers/spans.cuh", *_WINDOW, "reduce.cuh"]
    return Source.assemble(
        "gemmery_reduce", params_struct(kernel.traits, False), [define(constants), functions.ops(), epilogue], parts
    )


def product_launch(
    kernel: Kernel, values: Mapping[str, Any], items: int, searches: bool, streams: bool = False
) -> Launch:
    """A wgmma block stays for many work items, because its load warps run ahead into the next.

    Other blocks take one item each, so that the hardware balances them, unless each would have to
    search through the groups from the start.
    """
    clusters = kernel.resident_clusters
    if not (isinstance(kernel, WgmmaKernel) or streams):
        clusters = SEARCHING_WAVES * clusters if searches else items
    source, blocks = product_source(kernel), min(items, clusters) * kernel.cluster_size
    # Blocks that start early crowd onto the first multiprocessors with room. More shared memory makes them spread.
    shared_bytes = max(kernel.shared_bytes, kernel.target.bytes_that_admit(ceil_div(blocks, kernel.target.sms)))
    return Launch(source, source.params.pack(values), blocks, kernel.threads, shared_bytes, kernel.cluster_size)
