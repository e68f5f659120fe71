"""A KernelSpec's source and launch, put together from what each of its parts provides."""

from __future__ import annotations

from functools import lru_cache

from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.operands.copy import operand_struct
from gemmery.kernels.parameters import params_struct
from gemmery.kernels.schedulers.base import Assignment
from gemmery.kernels.schedulers.rectangular import tile_constants
from gemmery.kernels.source import Source, include, structs
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.arithmetic import ceil_div


def _name(spec: KernelSpec) -> str:
    a, b, scheduler = spec.operands.a, spec.operands.b, spec.scheduler
    layout, tile = ("t" if a.k_major else "n") + ("n" if b.k_major else "t"), "x".join(map(str, spec.tile))
    scheduling = scheduler.name + scheduler.tiling.suffix + "_in_cluster" * scheduler.splits_in_cluster
    return f"gemmery_{spec.config.mainloop}_{a.element.short}_{layout}_{tile}_{scheduling}"


@lru_cache(maxsize=1024)
def source_of(spec: KernelSpec) -> Source:
    functions, scheduler = Functions(), spec.scheduler
    provided = spec.provided() | structs(
        Block={"THREADS": spec.threads, "RESIDENT": spec.resident_blocks},
        Tile=tile_constants(spec.tile, spec.cluster, spec.threads, spec.teams),
        Scheduling={"BATCH_RANK": spec.operands.batch_rank, "K_ALIGNMENT": spec.k_alignment, **scheduler.constants()},
        Operands=spec.operands.constants(),
        Store=spec.store_constants(),
    )
    for side, name in enumerate("AB"):
        more, methods = spec.operand_members(side)
        tile, copy, number = spec.shared_tile(side), spec.thread_copy(side), spec.epilogue.types.numbers
        more = {"OFFSET": side * spec.tile_bytes[0], **more}
        provided[name] = operand_struct(name, spec.operands[side], tile, copy, functions, number, more, methods)
    provided |= spec.epilogue.provided(functions) | {
        "Functions": functions.ops(),
        "Scheduler": include(f"schedulers/{scheduler.name}.cuh") + include(scheduler.wrapper),
        "Tiling": include(scheduler.tiling.header),
    }
    return Source.assemble(_name(spec), spec.header, params_struct(spec, spec.map_fields()), provided, spec.macros())


def emit_product(spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> None:
    work, source = spec.scheduler.work(spec, assignment, launches), source_of(spec)
    waves, cluster = 1 if spec.is_persistent and work.parts == 1 else work.waves, spec.cluster_size * work.parts
    blocks = ceil_div(min(work.items, waves * spec.resident_clusters) if waves else work.items, spec.teams) * cluster
    spreading = spec.spreading_bytes(ceil_div(blocks, spec.target.sms_for(work.parts)))
    shared_bytes = max(spec.shared_bytes, work.shared_bytes, spreading)
    params = source.params.pack(work.values | spec.map_values(assignment.problem))
    launches.append(Launch(source, params, blocks, spec.threads, shared_bytes, cluster))
    if work.then:
        launches.append(work.then)
