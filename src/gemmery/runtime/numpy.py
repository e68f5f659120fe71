"""Runs a job on NumPy's BLAS, with the kernels' meaning: accumulators of f32 or wider, and one rounding."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.expr.operators import MULTIPLY
from gemmery.expr.program import INPUT, NUMBER, Program
from gemmery.kernels.epilogue.sinks import sink_of
from gemmery.kernels.routines.registry import forms_of
from gemmery.problem.dtypes import F32, DType, compute_type
from gemmery.problem.epilogue_types import epilogue_types
from gemmery.problem.job import Job
from gemmery.problem.problem import SCALE_BLOCK, Operand, Problem
from gemmery.problem.products.base import ALL, Part
from gemmery.problem.quantization import Quantization
from gemmery.problem.quantized import f32_matrix, through_workspace
from gemmery.problem.rounding import round_to
from gemmery.problem.routines import Routine
from gemmery.problem.signature import ALPHA
from gemmery.problem.view import WORKSPACE, View
from gemmery.runtime.host_folds import HostFold
from gemmery.runtime.host_programs import evaluator, widened
from gemmery.runtime.host_quantize import quantize

Array = NDArray[Any]
MODERATE_EXPONENT = 48
"""With larger or smaller block scales, scaled values or their products could leave the range of f32."""
BLOCK = 16384
"""The epilogue takes about so many elements at a time, so that its steps stay in the cache."""
PANEL, PANEL_ROWS = 1 << 22, 256
"""A reduction takes about so many elements at a time, but enough rows to keep BLAS fast."""
_SCALED_SUM = Program(((INPUT, (0,)), (NUMBER, (ALPHA,)), (MULTIPLY, (0, 1))), (2,))


class NumPyExecutable:
    workspace_bytes = 0

    def __init__(self, job: Job) -> None:
        self._job = job

    @cached_property
    def _products(self) -> list[tuple[int, _Product | _QuantizingProduct]]:
        problems = enumerate(self._job.problems)
        return [(index, _product(each)) for index, each in problems if _writes(each)]

    @np.errstate(all="ignore")
    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        if isinstance(first := self._job.members[0].problem, Quantization):
            for copy in first.copies:
                quantize(copy, addresses, numbers)
        elif isinstance(first, Routine):
            forms, views = forms_of(first.name), self._job.members[0].views
            evaluate = first.program and evaluator(first.program, forms.types_of(first))
            leading = (first, lambda inputs: evaluate(inputs, numbers)) if evaluate else ()
            forms.on_host(*leading, *(view.as_numpy(addresses[view.buffer]) for view in views))
        count = len(self._job.members)
        for index, product in self._products:
            product.run(addresses[index::count], numbers)


def _writes(problem: Problem) -> bool:
    return bool(problem.product.reductions or problem.product.quantized) or not problem.is_empty


def _read(operand: Operand, part: Part, addresses: list[int]) -> Any:
    return operand.view.as_numpy(addresses[operand.view.buffer])[part]


def _gathered(operand: Operand, part: Part, addresses: list[int]) -> Any:
    assert operand.gather
    (index, along_k, bound), view = operand.gather, operand.view
    axis, whole = (-1, part._replace(ks=ALL)) if along_k else (-2, part._replace(rows=ALL))
    picks = index.as_numpy(addresses[index.buffer])[part[axis]].astype(np.int64)
    source = view.resized(axis, bound).as_numpy(addresses[view.buffer])[whole].swapaxes(axis, 0)
    found, inside = np.zeros((len(picks), *source.shape[1:]), source.dtype), (picks >= 0) & (picks < bound)
    found[inside] = source[picks[inside]]
    return found.swapaxes(axis, 0)


def _mapped(values: Array, function: Program, dtype: DType, numbers: list[float]) -> Array:
    given, found = (values.real, values.imag) if dtype.part else (values,), np.empty_like(values)
    results = evaluator(function, epilogue_types(function, compute_type(dtype), len(given), (), ()))(given, numbers)
    for part, result in zip((found.real, found.imag) if dtype.part else (found,), results, strict=True):
        part[...] = round_to(np.asarray(result), dtype.part or dtype)
    return found


class _Product:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.is_complex = problem, problem.element.part is not None
        self.compute = (problem.element if self.is_complex else problem.compute).numpy
        self.epilogue = evaluator(problem.program, problem.epilogue_types)
        self.is_bare = problem.program == _SCALED_SUM and problem.outs[0].dtype is problem.compute

    def operand(self, operand: Operand, part: Part, addresses: list[int], numbers: list[float]) -> Array:
        batch, rows, ks = part
        read = _gathered if operand.gather else _read
        values: Array = read(operand, part, addresses)
        if operand.function:
            values = _mapped(values, operand.function, operand.view.dtype, numbers)
        values = np.asarray(widened(values, self.compute))
        if operand.scale:
            scale, (extent, k) = operand.scale.as_numpy(addresses[operand.scale.buffer])[batch], operand.view.shape[-2:]
            down = np.minimum(np.arange(extent)[rows] // operand.grain, scale.shape[-2] - 1)
            across = np.minimum(np.arange(k)[ks] // SCALE_BLOCK, scale.shape[-1] - 1)
            scale = scale.astype(np.float32)
            if (np.abs(np.frexp(scale)[1]) > MODERATE_EXPONENT).any():
                scale = scale.astype(np.float64)
            values = values * scale[..., down, :][..., across]
        return values

    def ends(self, addresses: list[int]) -> list[int]:
        problem = self.problem
        if problem.ends:
            return list(problem.ends.as_numpy(addresses[problem.ends.buffer]).tolist())
        size = problem.product.k_grain(problem.k)
        return [*range(size, size * problem.matrices, size), problem.k] if size else []

    def run(self, addresses: list[int], numbers: list[float]) -> None:
        problem, ends = self.problem, self.ends(addresses)
        outs = [out.as_numpy(addresses[out.buffer]) for out in problem.outs]
        for part in problem.product.parts(ends):
            self.multiply(part, [out[part.batch, part.rows, :] for out in outs], addresses, numbers)
        for out in outs if problem.product.cuts_rows else ():
            out[0, max(ends, default=0) :] = 0
        sink_of(problem.product).finish(outs)

    def multiply(self, part: Part, outs: list[Array], addresses: list[int], numbers: list[float]) -> None:
        problem, (batch, rows, ks) = self.problem, part
        ks = ks if problem.reads_operands else slice(0)
        a = self.operand(problem.a, Part(batch, rows, ks), addresses, numbers)
        inputs: list[Any]
        if problem.bs[0].coded:
            from gemmery.runtime.host_coded import coded_product

            inputs = [coded_product(a, b, batch, problem.a.view.dtype, addresses) for b in problem.bs]
        elif self.is_complex:
            products = [a @ self.operand(b, Part(batch, ALL, ks), addresses, numbers).mT for b in problem.bs[::2]]
            inputs = [each for product in products for each in (product.real, product.imag)]
        else:
            bs = [self.operand(b, Part(batch, ALL, ks), addresses, numbers).mT for b in problem.bs]
            if self.is_bare and numbers[ALPHA] == 1:
                np.matmul(a, bs[0], out=outs[0])
                return
            inputs = [a @ b for b in bs]
        for index, arg in enumerate(problem.args):
            inputs.append(0 if index in problem.unread_args else arg.as_numpy(addresses[arg.buffer])[batch, rows, :])
        if outs[0].size <= BLOCK:
            self.store(inputs, outs, numbers)
            return
        step = max(1, BLOCK * outs[0].shape[-2] // outs[0].size)
        for start in range(0, outs[0].shape[-2], step):
            block = ..., slice(start, start + step), ALL
            self.store(
                [each[block] if np.ndim(each) else each for each in inputs], [out[block] for out in outs], numbers
            )

    def store(self, inputs: list[Any], outs: list[Array], numbers: list[float]) -> None:
        results = [
            round_to(each, view.dtype)
            for each, view in zip(self.epilogue(inputs, numbers), self.problem.outs, strict=True)
        ]
        # An output may be an argument too, and another result may still be a view of that argument.
        for out, result in zip(outs, [each.copy() for each in results] if len(outs) > 1 else results, strict=True):
            out[...] = result


class _ReducingProduct(_Product):
    """Works through panels of rows, so that no whole matrix is made."""

    def __init__(self, problem: Problem) -> None:
        pairs, dtype = zip(problem.outs, problem.product.reductions, strict=True), problem.epilogue_types.results
        self.outs = problem.outs
        outs = [out._replace(dtype=dtype) if reduction else out for out, reduction in pairs]
        super().__init__(problem.with_arrays(problem.a, problem.bs, outs, problem.args))

    def run(self, addresses: list[int], numbers: list[float]) -> None:
        problem, ends = self.problem, self.ends(addresses)
        parts = list(problem.product.parts(ends))
        for part in parts + [Part(0, slice(max(ends, default=0), None), ALL)] * problem.product.cuts_rows:
            begin, end, _ = part.rows.indices(problem.m)
            is_group = any(part is each for each in parts)
            folds = [
                reduction and HostFold(reduction, out, addresses[out.buffer], part.batch, begin)
                for out, reduction in zip(self.outs, problem.product.reductions, strict=True)
            ]
            batch = problem.batch if part.batch is ... else ()
            step = max(PANEL_ROWS, PANEL // max(1, math.prod(batch) * problem.n))
            for top in range(begin, end, step):
                rows = slice(top, min(top + step, end))
                panels = [
                    np.empty((*batch, rows.stop - top, problem.n), out.dtype.numpy)
                    if fold
                    else out.as_numpy(addresses[out.buffer])[part.batch, rows, :]
                    for out, fold in zip(problem.outs, folds, strict=True)
                ]
                if is_group and panels[0].size:
                    self.multiply(part._replace(rows=rows), panels, addresses, numbers)
                for panel, fold in zip(panels, folds, strict=True):
                    if not is_group:
                        panel[...] = 0
                    if fold:
                        fold.take(panel, rows)
            for fold in filter(None, folds if is_group else ()):
                fold.finish()


class _QuantizingProduct:
    """Computes each value into an f32 matrix, and quantises that."""

    def __init__(self, problem: Problem) -> None:
        self.elements = 0
        self.problem, self.jobs = through_workspace(problem, frozenset(), self.scratch)

    def scratch(self, shape: tuple[int, ...]) -> View:
        view = f32_matrix(WORKSPACE, shape, F32.size * self.elements)
        self.elements += math.prod(shape)
        return view

    def run(self, addresses: list[int], numbers: list[float]) -> None:
        workspace = np.empty(self.elements, np.float32)
        addresses = [*addresses, workspace.ctypes.data]
        if _writes(self.problem):
            _product(self.problem).run(addresses, numbers)
        for job in self.jobs:
            quantize(job, addresses, numbers)


@lru_cache(maxsize=16384)
def _product(problem: Problem) -> _Product | _QuantizingProduct:
    if problem.product.quantized:
        return _QuantizingProduct(problem)
    return _ReducingProduct(problem) if problem.product.reductions else _Product(problem)
