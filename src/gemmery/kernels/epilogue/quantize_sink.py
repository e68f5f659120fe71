"""The sink of gm.quantize. It stands before another, which takes the outputs that are not quantised.

Where a tile holds whole blocks, the kernel quantises them: see quantize_sink.cuh. Any other value is an f32 output to
the kernel. It lies in the workspace, and gm.quantize's own kernels follow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gemmery.kernels.cost import Constants, Features, Shape, Terms, total
from gemmery.kernels.epilogue.base import Access, Sink
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.operands.quantize import emit_quantization
from gemmery.kernels.source import Definitions, Provided, include
from gemmery.lazy import cached_property
from gemmery.problem.dtypes import F32, DType, dtype_of
from gemmery.problem.problem import SCALE_BLOCK, Problem
from gemmery.problem.products.base import Product
from gemmery.problem.quantization import Quantization
from gemmery.problem.quantized import f32_matrix, kept_outputs, through_workspace, unquantized
from gemmery.problem.view import WIDEST_ACCESS, WORKSPACE, View

if TYPE_CHECKING:
    from collections.abc import Callable

    from gemmery.kernels.spec import KernelSpec

STEPS_PER_ELEMENT = 7
"""What quantising an element in a tile costs, in steps of the epilogue."""
REGISTERS = 24
"""For a row's bytes, its scale and its addresses."""


@dataclass(frozen=True)
class Quantizing(Sink):
    """Its hooks are given the problem as `seen`, and count that one's outputs."""

    product: Product
    in_tiles: frozenset[int]
    """The product's outputs that this kernel quantises itself."""
    sink_of: Callable[[Product], Sink]
    splits: bool = False

    @cached_property
    def _kept(self) -> list[int]:
        return kept_outputs(self.product, self.in_tiles)

    @cached_property
    def _inner(self) -> Sink:
        sink = self.sink_of(unquantized(self.product, self._kept))
        return sink.for_split_tiles() if self.splits else sink

    @cached_property
    def _targets(self) -> dict[int, DType]:
        """By the kernel's output. The next one takes the scales."""
        kept = enumerate(self._kept)
        return {
            at: dtype_of(own.dtype, "a type")
            for at, i in kept
            if i in self.in_tiles and (own := self.product.quantized[i])
        }

    @cached_property
    def _own(self) -> set[int]:
        return {output for index in self._targets for output in (index, index + 1)}

    @property
    def pools_warps(self) -> bool:  # type: ignore[override]
        return self._inner.pools_warps

    @property
    def orders_additions(self) -> bool:  # type: ignore[override]
        return self._inner.orders_additions

    @property
    def fills_workspace(self) -> bool:  # type: ignore[override]
        return self._inner.fills_workspace or self._later > 0

    @property
    def registers(self) -> int:  # type: ignore[override]
        return REGISTERS * len(self.in_tiles)

    @property
    def _later(self) -> int:
        """How many values go through the workspace."""
        return sum(bool(own and not own.is_scale) for own in self.product.quantized) - len(self.in_tiles)

    def for_split_tiles(self) -> Sink:
        return replace(self, in_tiles=frozenset(), splits=True)

    def for_any_tile(self) -> Sink:
        return replace(self, in_tiles=frozenset()) if self.in_tiles else self

    def suits(self, spec: KernelSpec) -> bool:
        return not self.in_tiles or (spec.store.offers_pieces and spec.tile[1] % SCALE_BLOCK == 0)

    def seen(self, problem: Problem) -> Problem:
        return through_workspace(problem, self.in_tiles, lambda shape: f32_matrix(WORKSPACE, shape))[0]

    def access(self, problem: Problem, index: int) -> Access:
        if index in self._own:
            return Access(F32, True, WIDEST_ACCESS // F32.size, stored=False, buffered=False)
        return self._inner.access(problem, index)

    def stored(self, problem: Problem) -> list[View]:
        own = [problem.outs[index] for index in self._own]
        return [view for view in self._inner.stored(problem) if view not in own]

    def constants(self, index: int | None) -> Definitions:
        inner = self._inner.constants(index)
        if index is None or not self.in_tiles:
            return inner
        target = self._targets.get(index)
        return {
            **inner,
            "QUANTIZED": target is not None,
            "IS_SCALE": index - 1 in self._targets,
            "Target": target or F32,
        }

    def provided(self) -> Provided:
        inner = self._inner
        if not self.in_tiles:
            return inner.provided()
        return {
            "OtherSink": f"{include(inner.header)}using OtherSink = {inner.struct};\n",
            "Sink": include("epilogue/quantize_sink.cuh"),
        }

    def _with_scratch(self, problem: Problem, launches: LaunchList) -> tuple[Problem, list[Quantization]]:
        def scratch(shape: tuple[int, ...]) -> View:
            return f32_matrix(WORKSPACE, shape, launches.reserve(F32.size * math.prod(shape)).offset)

        return through_workspace(problem, self.in_tiles, scratch)

    @contextmanager
    def around(self, spec: KernelSpec, problem: Problem, launches: LaunchList) -> Iterator[Problem]:
        problem, jobs = self._with_scratch(problem, launches)
        with self._inner.around(spec, problem, launches) as problem:
            yield problem
        for job in jobs:
            emit_quantization(launches, job)

    def without_product(self, problem: Problem, launches: LaunchList) -> None:
        own = replace(self, in_tiles=frozenset())
        problem, jobs = own._with_scratch(problem, launches)
        own._inner.without_product(problem, launches)
        for job in jobs:
            emit_quantization(launches, job)

    def traffic(self, kernels: Features, shape: Shape, constants: Constants) -> Any:
        return self._inner.traffic(kernels, shape, constants) + shape.m * shape.n * len(self.in_tiles)

    def terms(self, kernels: Features, elements: Any, constants: Constants) -> Terms:
        own = elements * constants.epilogue.step * STEPS_PER_ELEMENT * len(self.in_tiles)
        return {**self._inner.terms(kernels, elements, constants), "quantising": own}

    def later_terms(self, shape: Shape, constants: Constants) -> Terms:
        moved = total(shape.copies * shape.m * shape.n) * (F32.size + 1)
        return {"quantising kernel": self._later * (constants.reduction.launch + moved / constants.call.memory_rate)}
