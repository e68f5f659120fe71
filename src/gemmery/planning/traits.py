"""What a kernel's source must know of a problem. Sizes, strides and addresses are not part of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gemmery.epilogue.program import Program
from gemmery.problem.dtypes import F32, DType, sum_type
from gemmery.problem.epilogue_types import EpilogueTypes
from gemmery.problem.problem import Kind, Operand, Problem
from gemmery.problem.view import WIDEST_ACCESS, View

MAX_MAP_STRIDE = 1 << 40

_SCHEDULERS = {
    Kind.DENSE: "dense",
    Kind.RAGGED_ROWS: "ragged_rows",
    Kind.RAGGED_K: "sliced",
    Kind.PARTITIONED: "sliced",
}


def has_tensor_map(view: View, inner: int) -> bool:
    """Whether the copy engine can address `view`, with `inner` (-1 or -2) as its innermost axis."""
    outer = -3 - inner
    return (
        view.is_contiguous(inner)
        and view.vector(inner) * view.dtype.size == WIDEST_ACCESS
        and all(0 <= stride * view.dtype.size < MAX_MAP_STRIDE for stride in view.strides)
        and (view.strides[outer] > 0 or view.shape[outer] == 1 or 0 in view.shape)
    )


def _can_store(view: View) -> bool:
    """The copy engine clips a store only to whole 16-byte pieces, so a row must end on one."""
    return has_tensor_map(view, -1) and view.shape[-1] * view.dtype.size % WIDEST_ACCESS == 0 and view.shape[-1] > 0


@dataclass(frozen=True)
class Load:
    """How A, or every B, is read."""

    source: DType
    element: DType
    """The type in shared memory."""
    k_major: bool
    contiguous: bool
    vector: int
    function: Program | None = None
    grain: int = 0
    scale: DType = F32
    """The type of its block scales."""

    @staticmethod
    def of(operands: Sequence[Operand], element: DType, cuts: tuple[int, int] = (0, 0)) -> Load:
        """Groups may begin and end at any multiple of `cuts`, along the rows and along K. 0 means nowhere."""
        first = operands[0]
        inner = first.view.inner_axis
        vector = math.gcd(*(operand.view.vector(inner) for operand in operands), first.view.shape[inner], cuts[inner])
        contiguous = all(operand.view.is_contiguous(inner) for operand in operands)
        scale = first.scale.dtype if first.scale else F32
        return Load(first.view.dtype, element, inner == -1, contiguous, vector, first.function, first.grain, scale)


@dataclass(frozen=True)
class Access:
    """How the epilogue reaches an output or an argument."""

    dtype: DType
    contiguous: bool
    vector: int
    rows_differ: bool = True
    columns_differ: bool = True

    @property
    def is_full(self) -> bool:
        return self.rows_differ and self.columns_differ

    @staticmethod
    def of(view: View, is_output: bool) -> Access:
        contiguous = view.is_contiguous(-1)
        vector = math.gcd(view.vector(-1), view.shape[-1])
        if is_output:
            return Access(view.dtype, contiguous, vector)
        return Access(view.dtype, contiguous, vector, view.strides[-2] != 0, contiguous or view.strides[-1] != 0)


@dataclass(frozen=True)
class Traits:
    scheduler: str
    batch_rank: int
    a: Load
    b: Load
    products: int
    outs: tuple[Access, ...]
    args: tuple[Access, ...]
    program: Program
    numbers: int
    compute: DType
    epilogue_types: EpilogueTypes
    sum: DType
    tf32: bool
    promoted: bool
    """Whether each K step is summed apart, and then added to the total in true f32."""
    mapped_operands: bool
    mapped_outs: bool
    """Whether tensor maps can describe the operands, and the outputs."""
    turned_outs: bool
    """Whether they can describe the outputs by columns instead."""

    @staticmethod
    def of(problem: Problem, elements: tuple[DType, DType], promoted: bool, grouped: bool) -> Traits:
        k_cuts = {Kind.RAGGED_K: 1, Kind.PARTITIONED: problem.partition}.get(problem.kind, 0)
        outs = tuple(Access.of(view, True) for view in problem.outs)
        traits = Traits(
            scheduler="grouped" if grouped else _SCHEDULERS[problem.kind],
            batch_rank=len(problem.batch),
            a=Load.of([problem.a], elements[0], (int(problem.kind is Kind.RAGGED_ROWS), k_cuts)),
            b=Load.of(problem.bs, elements[1], (0, k_cuts)),
            products=len(problem.bs),
            outs=outs,
            args=tuple(Access.of(view, False) for view in problem.args),
            program=problem.program,
            numbers=problem.numbers,
            compute=problem.compute,
            epilogue_types=problem.epilogue_types,
            sum=sum_type(problem.a.view.dtype),
            tf32=problem.precision == "tf32",
            promoted=promoted or any(operand.scale for operand in problem.operands),
            mapped_operands=not grouped,
            mapped_outs=not grouped and all(map(_can_store, problem.outs)),
            turned_outs=not grouped
            and problem.kind is not Kind.RAGGED_ROWS
            and not any(operand.scale for operand in problem.operands)
            and {out.dtype.size for out in outs} in ({2}, {4})
            and all(_can_store(view.transposed) for view in problem.outs),
        )
        return traits._coarsened() if grouped else traits

    def _coarsened(self) -> Traits:
        """A group needs a kernel for each class of its members, so they count as wholly aligned or not at all."""
        arrays = (*self.outs, *(arg for arg in self.args if arg.contiguous))
        if all(map(_is_wide, arrays)) and all(
            load.vector * load.source.size == WIDEST_ACCESS for load in (self.a, self.b)
        ):
            return self
        return replace(
            self,
            a=replace(self.a, vector=1),
            b=replace(self.b, vector=1),
            outs=tuple(replace(out, vector=1) for out in self.outs),
            args=tuple(replace(arg, vector=1) for arg in self.args),
        )

    @property
    def block_scaled(self) -> bool:
        return bool(self.a.grain or self.b.grain)


def _is_wide(access: Access) -> bool:
    return access.vector * access.dtype.size == WIDEST_ACCESS
