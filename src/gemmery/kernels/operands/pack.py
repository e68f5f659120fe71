"""The packing kernel's source and launch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import Launch
from gemmery.kernels.operands.copy import operand_struct
from gemmery.kernels.operands.loads import Load
from gemmery.kernels.operands.shared_tile import BANK_ROW, SharedTile, ThreadCopy
from gemmery.kernels.parameters import gather_values, grid_struct, grid_values, matrix_values, problem_struct
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Source, define_struct, include
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import F32, DType
from gemmery.problem.problem import Operand, Problem
from gemmery.problem.view import WIDEST_ACCESS, WORKSPACE, View

THREADS = 256


class Writer(NamedTuple):
    """What the packing kernel makes of each run of elements. write.cuh is the plain one."""

    header: str
    reads: DType
    writes: DType
    vector: int
    planes: int = 1
    """How many matrices it writes, end to end along K. Several are each padded with zeros to whole runs."""
    constants: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def plain(element: DType) -> Writer:
        return Writer("operands/write.cuh", element, element, WIDEST_ACCESS // element.size)


def packed_like(source: View, element: DType, rows: int, k: int, inner: int) -> View:
    """Lines start on 128 bytes, or 16 if they are short. A batch axis that the source broadcasts stays so."""
    batch, (along, lines) = source.shape[:-2], (k, rows) if inner == -1 else (rows, k)
    pitch = round_up(along * element.size, BANK_ROW if along * element.size > 4 * BANK_ROW else 16) // element.size
    strides, size = [pitch, 1] if inner == -1 else [1, pitch], pitch * lines
    for extent, stride in zip(reversed(batch), reversed(source.strides[:-2]), strict=True):
        strides.insert(0, size if stride else 0)
        size *= extent if stride else 1
    return View(WORKSPACE, element, (*batch, rows, k), tuple(strides))


@dataclass(frozen=True)
class Pack:
    source: Operand
    target: View
    """In the workspace, at an offset that is yet to be chosen."""
    writer: Writer

    @staticmethod
    def of(operand: Operand, writer: Writer, inner: int) -> Pack:
        rows, k = operand.view.shape[-2:]
        k = writer.planes * round_up(k, writer.vector) if writer.planes > 1 else k
        return Pack(operand, packed_like(operand.view, writer.writes, rows, k, inner), writer)

    @property
    def bytes(self) -> int:
        return round_up(self.target.extent()[1], BANK_ROW)

    @property
    def traffic(self) -> int:
        """The bytes that it reads and writes for each element of the target."""
        return self.source.view.dtype.size // self.writer.planes + self.target.dtype.size

    def launch(self, problem: Problem, arch: int) -> Launch:
        return _launch(self, problem, arch)


def _tile(load: Load, k_major: bool, line: int) -> SharedTile:
    """For lines of so many elements in the target."""
    if load.k_major != k_major:
        side = 128 if load.element.size == 1 else 64
        return SharedTile.padded(load.element, k_major, side, side)
    longest = 256 if load.element.size > 1 else 512
    along = 32 if line <= 32 else longest // 2 if line <= longest // 2 else longest
    lines = 16 * longest // along
    return SharedTile.padded(load.element, k_major, *((lines, along) if k_major else (along, lines)))


@lru_cache(maxsize=256)
def _source(
    load: Load, tile: SharedTile, writer: Writer, batch_rank: int, number: DType, numbers: int, arch: int
) -> Source:
    functions = Functions()
    constants = {"VECTOR": writer.vector, "PLANES": writer.planes, **dict(writer.constants)}
    provided = helper_definitions(THREADS, batch_rank, (tile.extent, tile.depth, tile.depth)) | {
        "A": operand_struct("A", load, tile, ThreadCopy.of(load, tile, arch), functions, number),
        "Functions": functions.ops(),
        "Writing": define_struct("Writer", constants),
        "Writer": "#include <Writing>\n" + include(writer.header),
    }
    params = Struct(
        "Params",
        problem=problem_struct(batch_rank, 1, 0, load.index is not None),
        grid=grid_struct(batch_rank),
        plane_stride="i64",
        numbers=(number.cuda, numbers),
    )
    return Source.assemble("gemmery_pack", "operands/pack.cuh", params, provided)


def _launch(pack: Pack, problem: Problem, arch: int) -> Launch:
    source_view, target = pack.source.view, pack.target
    load = replace(Load.of([pack.source], pack.writer.reads), grain=0, scale=F32)
    batch, (rows, k), k_major = target.own_batch, source_view.shape[-2:], target.inner_axis == -1
    tile = _tile(load, k_major, k if k_major else rows)
    source = _source(load, tile, pack.writer, len(batch), problem.compute, problem.numbers, arch)
    # The planes' padding along K must be written too, as zeros.
    width = target.shape[-1] // pack.writer.planes
    grid = grid_values(ceil_div(rows, tile.extent), ceil_div(width, tile.depth), 1, batch)
    gathers = {"gathers": [gather_values(pack.source.gather)]} if pack.source.gather else {}
    arrays = {"a": matrix_values(source_view), "b": [matrix_values(target)], **gathers}
    values = {
        "problem": {**arrays, "m": rows, "n": width, "k": k},
        "grid": grid,
        "plane_stride": width * target.strides[-1] * target.dtype.size,
    }
    return Launch(source, source.params.pack(values), grid["tiles"], THREADS, tile.bytes, loops=True)
