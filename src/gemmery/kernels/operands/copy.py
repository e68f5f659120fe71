"""The struct that tells copy.cuh how an operand lies in global and in shared memory."""

from __future__ import annotations

from gemmery.kernels.functions import Functions
from gemmery.kernels.operands.loads import Load
from gemmery.kernels.operands.shared_tile import SharedTile, ThreadCopy
from gemmery.kernels.source import Definitions, define_struct
from gemmery.problem.dtypes import DType, compute_type
from gemmery.problem.epilogue_types import epilogue_types


def operand_struct(
    name: str,
    load: Load,
    tile: SharedTile,
    copy: ThreadCopy,
    functions: Functions,
    number: DType,
    more: Definitions | None = None,
    methods: tuple[str, ...] = (),
) -> str:
    """`number` is the type of the call's numbers. A mainloop may add `more` and `methods`."""
    statements, result = "", "x"
    if load.function:
        types = epilogue_types(load.function, compute_type(load.source), 1, (), ())
        statements, result = functions.body(load.function, types, "x")
    result = f"round_to_tf32({result})" if copy.rounds_to_tf32 else result
    definitions: Definitions = {
        "Source": load.source,
        "Element": load.element,
        "Compute": compute_type(load.source),
        "Number": number,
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
        "GATHERED": load.index is not None,
        "GATHERS_K": load.gathers_k,
        "INDEX_IS_PACKED": load.index_is_packed,
        "Index": load.index or "int",
        **(more or {}),
    }
    mapping = (
        "static DEVICE Source map(const Number* numbers, Source stored) {\n"
        f"  const Compute x = convert<Compute>(stored);\n{statements}  return convert<Source>(Compute({result}));\n}}"
    )
    return "#include <Functions>\n" + define_struct(name, definitions, (mapping,) * (result != "x") + methods)
