"""What a kernel's source must know of A and the Bs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gemmery.expr.program import Program
from gemmery.kernels.source import Definitions
from gemmery.problem.coding import BAND_ROWS, Coding
from gemmery.problem.dtypes import F32, DType, accumulator_type
from gemmery.problem.problem import PROMOTED, SCALE_BLOCK, Operand, Problem
from gemmery.problem.view import WIDEST_ACCESS


@dataclass(frozen=True)
class Load:
    """How A, or every B, is read: plain, gathered, with block scales, coded, or through a `gm.Mapped` function."""

    source: DType
    element: DType
    """The type in shared memory."""
    k_major: bool
    contiguous: bool
    vector: int
    function: Program | None = None
    grain: int = 0
    """The rows that share a block scale, or 0 without any."""
    scale: DType = F32
    """The type of its block scales."""
    index: DType | None = None
    """The type of its index, if it is gathered."""
    index_is_packed: bool = False
    gathers_k: bool = False
    coding: Coding | None = None
    """Of 4-bit weights, with a `group` that divides theirs, so that one kernel serves many."""

    @property
    def size(self) -> float:
        """The bytes of an element in memory."""
        return 0.5 + self.coding.record_bytes / BAND_ROWS / self.coding.group if self.coding else self.source.size

    @staticmethod
    def of(operands: Sequence[Operand], element: DType, cuts: tuple[int, int] = (0, 0)) -> Load:
        """Groups may begin and end at any multiple of `cuts`, along the rows and along K. 0 means nowhere."""
        first, gather = operands[0], operands[0].gather
        if first.coded:
            coding, words = first.coded.coding, first.stored
            coding = coding._replace(group=math.gcd(coding.group, words.shape[-1], SCALE_BLOCK))
            return Load(words.dtype, words.dtype, True, True, words.vector(-1), coding=coding)
        inner = first.view.inner_axis
        vector = math.gcd(*(operand.view.vector(inner) for operand in operands), first.view.shape[inner], cuts[inner])
        contiguous = all(operand.view.is_contiguous(inner) for operand in operands)
        scale = first.scale.dtype if first.scale else F32
        load = Load(first.view.dtype, element, inner == -1, contiguous, vector, first.function, first.grain, scale)
        if not gather:
            return load
        if gather.along_k == load.k_major:  # Each element is picked by itself.
            load = replace(load, contiguous=False, vector=1)
        packed = all(each.gather and each.gather.indices.is_contiguous(0) for each in operands)
        return replace(load, index=gather.indices.dtype, index_is_packed=packed, gathers_k=gather.along_k)


@dataclass(frozen=True)
class Operands:
    a: Load
    b: Load
    bs: int
    """How many Bs there are."""
    batch_rank: int
    accumulator: DType
    tf32: bool
    promoted: bool
    """Whether each K step is summed apart, and then added to the total in true f32."""
    promoted_k: int = 0
    """How much of K may be summed apart, where that is more than a step."""

    @staticmethod
    def of(problem: Problem, elements: tuple[DType, DType], promoted: bool, tf32: bool) -> Operands:
        k_cuts = problem.product.k_grain(problem.k)
        return Operands(
            a=Load.of([problem.a], elements[0], (int(problem.product.cuts_rows), k_cuts)),
            b=Load.of(problem.bs, elements[1], (0, k_cuts)),
            bs=len(problem.bs),
            batch_rank=len(problem.batch),
            accumulator=accumulator_type(problem.a.view.dtype),
            tf32=tf32,
            promoted=promoted or any(operand.scale for operand in problem.operands),
            promoted_k=SCALE_BLOCK * (problem.precision == PROMOTED),
        )

    def __getitem__(self, side: int) -> Load:
        return (self.a, self.b)[side]

    def count(self, side: int) -> int:
        return (1, self.bs)[side]

    @property
    def block_scaled(self) -> bool:
        return bool(self.a.grain or self.b.grain)

    @property
    def has_side_arrays(self) -> bool:
        return self.block_scaled or self.b.coding is not None

    @property
    def gathered_sides(self) -> list[int]:
        return [side for side in (0, 1) if self[side].index]

    @property
    def is_aligned(self) -> bool:
        return all(load.vector * load.source.size == WIDEST_ACCESS for load in (self.a, self.b))

    def unaligned(self) -> Operands:
        return replace(self, a=replace(self.a, vector=1), b=replace(self.b, vector=1))

    def columns_per_scale(self, warp_columns: int, thread_columns: int) -> int:
        """How many of a thread's columns in a row are sure to share one of B's scales."""
        return max(1, thread_columns * math.gcd(warp_columns, self.b.grain) // warp_columns)

    def features(self) -> dict[str, float]:
        return {
            "a_size": self.a.source.size,
            "b_size": self.b.size * self.bs,
            "accumulator_size": self.accumulator.size * self.bs,
            "gathers_k": self.a.gathers_k or self.b.gathers_k,
            "promoted": self.promoted,
            "block_scaled": self.block_scaled,
        }

    def constants(self) -> Definitions:
        return {
            "BS": self.bs,
            "Accumulator": self.accumulator,
            "TF32": self.tf32,
            "PROMOTED": self.promoted,
            "BLOCK_SCALED": self.block_scaled,
            "SIDE_ARRAYS": self.has_side_arrays,
            "SCALE_BLOCK": SCALE_BLOCK,
        }
