"""What a kernel's source must know of the epilogue, and the contracts of its two seams.

A store brings accumulators of some layout through the element-wise program. A sink says what becomes of the results.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery.expr.program import OPS, Program
from gemmery.kernels import tma
from gemmery.kernels.cost import Constants, Features, Shape, Terms
from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.source import Definitions, Provided, define_struct, include
from gemmery.lazy import cached_property
from gemmery.problem.dtypes import DType
from gemmery.problem.epilogue_types import EpilogueTypes
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS, View

if TYPE_CHECKING:
    from gemmery.kernels.spec import KernelSpec


@dataclass(frozen=True)
class Sink:
    """What becomes of the results. This one stores each in its own place, and store.cuh shows the device's hooks."""

    header, struct = "epilogue/store.cuh", "StoreSink"
    pools_warps = False
    """Whether it needs the pieces of several warps as one block."""
    transposes = False
    """Whether it writes columns too. Stores then offer it blocks that are tall as well as wide."""
    fills_workspace = False
    """Whether it writes whole matrices there."""
    orders_additions = False
    """Whether the tile and the warps decide the bits of what it writes."""
    registers = 0
    """What it needs in each thread, which arguments must not take by being requested early."""

    @property
    def only_stores(self) -> bool:
        """Whether results may come from any thread, in any order."""
        return self.header == Sink.header

    def for_split_tiles(self) -> Sink:
        """The one that takes its place where a reduction kernel must offer it results too."""
        return self

    def suits(self, spec: KernelSpec) -> bool:
        return True

    def for_any_tile(self) -> Sink:
        """The one that takes its place where it suits no kernel."""
        return self

    def seen(self, problem: Problem) -> Problem:
        """With the outputs that the product's kernel has."""
        return problem

    def access(self, problem: Problem, index: int) -> Access:
        """How the kernel reaches an output."""
        return Access.of(problem.outs[index], True)

    def stored(self, problem: Problem) -> Sequence[View]:
        """The matrices that it writes element by element."""
        return problem.outs

    def constants(self, index: int | None) -> Definitions:
        """What it adds to an output's `Array`, or with None to `Epilogue`."""
        return {}

    def provided(self) -> Provided:
        return {"Sink": f"{include(self.header)}using Sink = {self.struct};\n"}

    def around(self, spec: KernelSpec, problem: Problem, launches: LaunchList) -> AbstractContextManager[Problem]:
        """Gives the problem for the product's kernel, and may add launches after that one's."""
        return nullcontext(problem)

    def without_product(self, problem: Problem, launches: LaunchList) -> None:
        """It may add launches for a problem with no elements."""

    def finish(self, outs: Sequence[NDArray[Any]]) -> None:
        """The NumPy form. It is given outputs that hold every result."""

    def traffic(self, kernels: Features, shape: Shape, constants: Constants) -> Any:
        """The bytes that one matrix's results count as in memory."""
        row, edges = shape.n * kernels.out_size, kernels.out_askew * (np.ceil(shape.n / kernels.n) - 1)
        own, straddling = constants.epilogue, kernels.out_askew * kernels.in_pieces * (kernels.masked_stores > 0) * row
        return shape.m * (row + np.minimum(edges * own.askew_edge, row) + own.askew_piece * straddling)

    def terms(self, kernels: Features, elements: Any, constants: Constants) -> Terms:
        """What it adds to the store, for so many elements of a tile."""
        return {}

    def later_terms(self, shape: Shape, constants: Constants) -> Terms:
        """What it adds to the call."""
        return {}


class Store(ABC):
    """One kernel's way from its accumulators to the sink."""

    offers_pieces = False
    """Whether a warp offers all of a row of the tile, in pieces. Otherwise threads offer runs."""

    @property
    @abstractmethod
    def partial_rows(self) -> int:
        """How many rows it can offer a sink together."""

    @abstractmethod
    def constants(self) -> Definitions:
        """The struct `Store`."""

    @abstractmethod
    def features(self) -> dict[str, float]: ...

    @abstractmethod
    def facts(self) -> Iterator[tuple[str, str]]:
        """For `gemmery explain`."""

    @abstractmethod
    def owners(self) -> NDArray[Any]:
        """The thread that applies the epilogue to each element of the tile."""


class Access(NamedTuple):
    """How the epilogue reaches an output or an argument."""

    dtype: DType
    contiguous: bool
    vector: int
    rows_differ: bool = True
    columns_differ: bool = True
    stored: bool = True
    buffered: bool = True
    """Whether an output reaches memory element by element, and whether it passes through shared memory."""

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
class Epilogue:
    outs: tuple[Access, ...]
    args: tuple[Access, ...]
    program: Program
    numbers: int
    types: EpilogueTypes
    sink: Sink
    tma_rows: bool
    tma_columns: bool
    """Whether TMA can store the outputs by rows, and by columns."""
    tma_arguments: bool
    """Whether there are full arguments, and TMA can load them all by rows."""

    @staticmethod
    def of(problem: Problem, sink: Sink, has_tensor_maps: bool) -> Epilogue:
        problem = sink.seen(problem)
        stored, args = sink.stored(problem), tuple(Access.of(view, False) for view in problem.args)
        full = [view for view, arg in zip(problem.args, args, strict=True) if arg.is_full]
        return Epilogue(
            outs=tuple(sink.access(problem, index) for index in range(len(problem.outs))),
            args=args,
            program=problem.program,
            numbers=problem.numbers,
            types=problem.epilogue_types,
            sink=sink,
            tma_rows=has_tensor_maps and all(map(tma.can_store, stored)),
            tma_columns=has_tensor_maps
            and not (sink.transposes or problem.product.reductions)
            and not problem.product.cuts_rows
            and not any(operand.scale for operand in problem.operands)
            and {out.dtype.size for out in problem.outs} in ({2}, {4})
            and all(tma.can_store(view.transposed) for view in problem.outs),
            tma_arguments=has_tensor_maps and bool(full) and all(tma.can_load(view, -1) for view in full),
        )

    @property
    def bs(self) -> int:
        return len(self.types.inputs) - len(self.args)

    @cached_property
    def full_bytes(self) -> int:
        """Of one element of each full argument."""
        return sum(arg.dtype.size for arg in self.args if arg.is_full)

    @cached_property
    def held_outputs(self) -> int:
        """Those that wait in registers while another is stored."""
        return len(self.outs) - 1 + any(not out.stored for out in self.outs)

    @cached_property
    def widest_buffered(self) -> int:
        """The bytes of the widest element that passes through shared memory."""
        return max((out.dtype.size for out in self.outs if out.buffered), default=1)

    @property
    def is_aligned(self) -> bool:
        arrays = (*self.outs, *(arg for arg in self.args if arg.contiguous))
        return all(array.vector * array.dtype.size == WIDEST_ACCESS for array in arrays)

    @property
    def has_long_function(self) -> bool:
        """Whether it calls one that CUDA computes by a polynomial, which takes registers."""
        sources = [OPS[op].cuda for op, _ in self.program.steps if op in OPS]
        return any(name in source for source in sources for name in ("erf(", "erfc(", "gamma(", "pow("))

    def unaligned(self) -> Epilogue:
        outs, args = (tuple(array._replace(vector=1) for array in arrays) for arrays in (self.outs, self.args))
        return replace(self, outs=outs, args=args)

    def features(self) -> dict[str, float]:
        # The compiler shares the other steps along a row or a column.
        varying = [*range(self.bs), *(self.bs + i for i, arg in enumerate(self.args) if arg.is_full)]
        stored = [out for out in self.outs if out.stored]
        steps = zip(self.program.steps, self.program.reached_from(varying), strict=True)
        return {
            "out_size": sum(out.dtype.size for out in stored),
            "out_askew": any(out.vector * out.dtype.size < WIDEST_ACCESS for out in stored),
            "masked_stores": 0 if self.tma_rows or self.tma_columns else sum(1 / out.vector for out in stored),
            # The length of an op's source stands in for its cost, so that a user's op needs no figure.
            "epilogue_steps": sum(len(OPS[op].cuda) // 16 + 1 for (op, _), reached in steps if reached and op in OPS),
            "unfolded": self.sink.fills_workspace,
            "full_arguments": sum(arg.is_full for arg in self.args),
        }

    def terms(self, kernels: Features, elements: Any, constants: Constants) -> Terms:
        own = constants.epilogue
        argument = np.where(kernels.boxed, own.boxed_argument, own.argument)
        askew = own.askew_byte * kernels.out_askew * kernels.out_size
        return {
            "masked stores": elements * (own.masked_access * kernels.masked_stores + askew),
            "program": elements * own.step * kernels.epilogue_steps,
            "arguments": elements * argument * kernels.full_arguments,
            **self.sink.terms(kernels, elements, constants),
        }

    def provided(self, functions: Functions) -> Provided:
        """`Epilogue`, with each `Array` and the program, and `Sink`."""
        arrays, types = (*self.outs, *self.args), self.types
        statements, results = functions.body(self.program, types, "input(Index<{}>{{}})")
        values = (*[types.results] * len(self.outs), *types.inputs[self.bs :])
        counts = {"OUTPUTS": len(self.outs), "ARRAYS": len(arrays), **self.sink.constants(None)}
        text = [
            "#include <Functions>",
            define_struct("Epilogue", {**counts, "Input": types.inputs[0], "Result": types.results}),
            "template <int I> struct Array;",
        ]
        last_ops = [OPS.get(self.program.steps[step][0]) for step in self.program.results] + [None] * len(self.args)
        for index, (array, value, op) in enumerate(zip(arrays, values, last_ops, strict=True)):
            members: Definitions = {
                "Type": op.stored_as.format(array.dtype.cuda) if op else array.dtype,
                "Value": value,
                "CONTIGUOUS": array.contiguous,
                "VECTOR": array.vector,
                "STORED": array.stored,
                "ROWS_DIFFER": array.rows_differ,
                "COLUMNS_DIFFER": array.columns_differ,
                **(self.sink.constants(index) if index < len(self.outs) else {}),
            }
            text.append("template <> " + define_struct(f"Array<{index}>", members))
        text.append(
            "template <class Inputs>\nDEVICE Vector<Epilogue::Result, Epilogue::OUTPUTS> "
            f"epilogue(const {types.numbers.cuda}* numbers, Inputs input) {{\n{statements}  return {{{results}}};\n}}\n"
        )
        return {"Epilogue": "\n".join(text), **self.sink.provided()}
