"""The structs A, B and C, which tell kernels how operands lie in memory and in registers."""

from __future__ import annotations

import math

from gemmery.codegen.functor import Functions
from gemmery.codegen.source import Definitions, define_struct
from gemmery.planning.instructions import Fragment
from gemmery.planning.multistage import MultistageKernel
from gemmery.planning.shared_tile import SharedTile, ThreadCopy
from gemmery.planning.traits import Load
from gemmery.problem.dtypes import F32, F64, I32, DType, compute_type
from gemmery.problem.epilogue_types import epilogue_types
from gemmery.problem.view import WIDEST_ACCESS


def operand_struct(
    name: str,
    load: Load,
    tile: SharedTile,
    copy: ThreadCopy,
    functions: Functions,
    more: Definitions | None = None,
    methods: tuple[str, ...] = (),
) -> str:
    """What kernels/mainloops/copy.cuh needs, and `more`."""
    statements, result = "", "x"
    if load.function:
        types = epilogue_types(load.function, compute_type(load.source), 1, (), ())
        statements, result = functions.body(load.function, types, "x")
    result = f"round_to_tf32({result})" if copy.rounds_to_tf32 else result
    definitions: Definitions = {
        "Source": load.source,
        "Element": load.element,
        "EXTENT": tile.extent,
        "K_MAJOR": tile.k_major,
        "LINE": tile.line,
        "LINES": tile.lines,
        "PITCH": tile.pitch,
        "SWIZZLE_UNIT": tile.swizzle_unit,
        "SWIZZLE_PERIOD": tile.swizzle_period,
        "SOURCE_K_MAJOR": load.k_major,
        "CONTIGUOUS": load.contiguous,
        "VECTOR": copy.vector,
        "LANES": copy.lanes,
        "ASYNC": copy.asynchronous,
        "MAPPED": result != "x",
        "SCALE_GRAIN": load.grain,
        "Scale": load.scale,
        **(more or {}),
    }
    mapping = f"static DEVICE Compute map(const Number* numbers, Compute x) {{\n{statements}  return {result};\n}}"
    return define_struct(f"struct {name}", definitions, (mapping,) * (result != "x") + methods)


def register_type(dtype: DType, is_operand: bool) -> str:
    """Tensor cores take their operands, and f16 sums, as raw words."""
    return dtype.cuda if dtype is F64 or (not is_operand and dtype in (F32, I32)) else "u32"


def registers(fragment: Fragment, dtype: DType) -> int:
    return fragment.values * dtype.size // max(4, dtype.size)


def _coordinate(name: str, fragment: Fragment, axis: int) -> str:
    terms = [
        f"({source} >> {bit} & 1) * {move[axis]}"
        for source, moves in (("lane", fragment.lane_bits), ("value", fragment.value_bits))
        for bit, move in enumerate(moves)
        if move[axis]
    ]
    return f"static constexpr u32 {name}(u32 lane, u32 value) {{ return {' + '.join(terms) or 0}; }}"


def fragment_members(kernel: MultistageKernel, operand: int) -> tuple[Definitions, tuple[str, ...]]:
    """What kernels/mainloops/fragments.cuh needs."""
    fragment, tile = kernel.fragment(operand), kernel.shared_tile(operand)
    element = kernel.instruction.operand
    register = register_type(element, not kernel.is_simt)
    definitions: Definitions = {
        "Fragment": f"Vector<{register}, {registers(fragment, element)}>",
        "VALUES": fragment.values,
        "SPAN": fragment.extent[0],
        "TILES": kernel.warp_tile[operand] // fragment.extent[0],
        "RUN": math.gcd(fragment.run(tile.k_major), WIDEST_ACCESS // tile.element.size),
        "LDMATRIX": kernel.uses_ldmatrix(operand),
    }
    return definitions, (_coordinate("mn", fragment, 0), _coordinate("k", fragment, 1))


def accumulator_struct(kernel: MultistageKernel) -> str:
    """A lane's sums of one instruction form a grid of ROWS by COLUMNS. `value` finds one in its registers."""
    fragment, dtype = kernel.instruction.c, kernel.instruction.accumulator
    down, across = ([bit for bit, move in enumerate(fragment.value_bits) if move[axis]] for axis in (0, 1))
    terms = [
        f"({name} >> {i} & 1) << {bit}" for name, bits in (("r", down), ("c", across)) for i, bit in enumerate(bits)
    ]
    definitions: Definitions = {
        "Fragment": f"Vector<{register_type(dtype, False)}, {registers(fragment, dtype)}>",
        "VALUES": fragment.values,
        "ROWS": 1 << len(down),
        "COLUMNS": 1 << len(across),
        "RUN": fragment.run(1),
    }
    value = f"static constexpr int value(int r, int c) {{ return {' | '.join(terms) or 0}; }}"
    return define_struct(
        "struct C", definitions, (_coordinate("row", fragment, 0), _coordinate("column", fragment, 1), value)
    )
