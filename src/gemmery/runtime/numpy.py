"""Runs a job on NumPy's BLAS, with the kernels' meaning: accumulators of f32 or wider, and one rounding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.errors import ConfigError
from gemmery.expr.operators import MULTIPLY
from gemmery.expr.program import INPUT, NUMBER, OPS, Program
from gemmery.kernels.config import Config
from gemmery.kernels.epilogue.sinks import SINKS
from gemmery.kernels.launch import LaunchList
from gemmery.problem.dtypes import I8
from gemmery.problem.epilogue_types import EpilogueTypes, epilogue_types
from gemmery.problem.job import Job
from gemmery.problem.problem import SCALE_BLOCK, Operand, Problem
from gemmery.problem.products.base import ALL, Part
from gemmery.problem.quantization import Quantization
from gemmery.problem.rounding import round_to
from gemmery.problem.signature import ALPHA
from gemmery.problem.view import View
from gemmery.runtime.backend import Backend

Array = NDArray[Any]
MODERATE_EXPONENT = 48
"""With larger or smaller block scales, scaled values or their products could leave the range of f32."""
_SCALED_SUM = Program(((INPUT, (0,)), (NUMBER, (ALPHA,)), (MULTIPLY, (0, 1))), (2,))


@dataclass(frozen=True)
class NumPyBackend(Backend):
    target = gpu = None

    def admit(self, job: Job, config: Config | None) -> Job:
        if config is not None or job.signature.batch_invariant:
            option = "batch_invariant" if config is None else "config"
            raise ConfigError(
                f"host arrays run on NumPy's BLAS, which cannot obey {option}=: "
                'call it inside `with gm.device("cuda")` or `with gm.device("emulator")`'
            )
        return job

    def load(self, job: Job, launches: LaunchList) -> NumPyExecutable:
        return NumPyExecutable(job)


class NumPyExecutable:
    workspace_bytes = 0

    def __init__(self, job: Job) -> None:
        self._problems = [member.problem for member in job.members]

    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        with np.errstate(all="ignore"):
            for index, problem in enumerate(self._problems):
                if isinstance(problem, Quantization):
                    _quantize(problem, addresses, numbers[0])
                elif not problem.is_empty:
                    _Product(problem, addresses[index :: len(self._problems)], numbers).run()


def _quantize(job: Quantization, addresses: list[int], number: float) -> None:
    x = job.source.as_numpy(addresses[job.source.buffer]).astype(job.compute.numpy)
    scale: Any = job.given_scale.as_numpy(addresses[job.given_scale.buffer]) if job.given_scale else np.float32(number)
    if job.new_scale:
        if not job.given:
            largest = _block_maxima(job, np.where(np.isfinite(x), np.abs(x), 0))
            ratio = (largest / x.dtype.type(job.values.dtype.largest)).astype(np.float32)
            scale = np.where(largest == 0, 1, np.maximum(ratio, np.finfo(np.float32).tiny))
        if job.values.dtype is I8:
            scale = np.where(_block_maxima(job, np.isnan(x) if job.given else ~np.isfinite(x)), np.nan, scale)
        written = job.new_scale.as_numpy(addresses[job.new_scale.buffer])
        written[...] = scale
        scale = written
    if scale.ndim:
        scale = scale[..., np.arange(x.shape[-2]) // job.block[0], :][..., np.arange(x.shape[-1]) // job.block[1]]
    largest = np.finfo(x.dtype).max
    quotient = np.where(np.isfinite(x), np.clip(x / scale, -largest, largest), x / scale)
    job.values.as_numpy(addresses[job.values.buffer])[...] = round_to(quotient, job.values.dtype)


def _block_maxima(job: Quantization, values: Array) -> Any:
    if job.whole or not values.size:
        return values.max(initial=0)
    for axis, side in zip((-2, -1), job.block, strict=True):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], side), axis=axis)
    return values


class _Product:
    def __init__(self, problem: Problem, addresses: list[int], numbers: list[float]) -> None:
        self.problem, self.addresses, self.compute = problem, addresses, problem.compute.numpy
        self.numbers = np.array(numbers)

    def array(self, view: View) -> Array:
        return view.as_numpy(self.addresses[view.buffer])

    def widened(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """Converts without repeating what is broadcast."""
        if array.dtype == dtype:
            return array
        once = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        return np.broadcast_to(once.astype(dtype), array.shape)

    def evaluate(self, program: Program, types: EpilogueTypes, inputs: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        for (what, operands), taken, stored in zip(program.steps, types.operands, types.values, strict=True):
            if what in OPS:
                found = OPS[what].numpy(*(self.widened(values[each], taken.numpy) for each in operands))
            else:
                found = (inputs if what == INPUT else self.numbers)[operands[0]]
            values.append(self.widened(np.asarray(found), stored.numpy))
        return [self.widened(values[result], types.results.numpy) for result in program.results]

    def operand(self, operand: Operand, batch: Any, rows: slice, ks: slice) -> Array:
        values = self.widened(self.array(operand.view)[batch, rows, ks], self.compute)
        if operand.function:
            types = epilogue_types(operand.function, self.problem.compute, 1, (), ())
            (mapped,) = self.evaluate(operand.function, types, [values])
            values = self.widened(round_to(np.broadcast_to(mapped, values.shape), operand.view.dtype), self.compute)
        if operand.scale:
            scale, (extent, k) = self.array(operand.scale)[batch], operand.view.shape[-2:]
            down = np.minimum(np.arange(extent)[rows] // operand.grain, scale.shape[-2] - 1)
            across = np.minimum(np.arange(k)[ks] // SCALE_BLOCK, scale.shape[-1] - 1)
            scale = scale.astype(np.float32)
            if (np.abs(np.frexp(scale)[1]) > MODERATE_EXPONENT).any():
                scale = scale.astype(np.float64)
            values = values * scale[..., down, :][..., across]
        return values

    def ends(self) -> list[int]:
        problem = self.problem
        if problem.ends:
            return list(self.array(problem.ends).tolist())
        size = problem.product.k_grain(problem.k)
        return [*range(size, size * problem.matrices, size), problem.k] if size else []

    def run(self) -> None:
        problem, ends = self.problem, self.ends()
        for part in problem.product.parts(ends):
            self.multiply(part)
        for out in map(self.array, problem.outs):
            if problem.product.cuts_rows:
                out[0, max(ends, default=0) :] = 0
            SINKS[problem.product.sink].finish(out)

    def multiply(self, part: Part) -> None:
        problem, (batch, rows, ks) = self.problem, part
        outs = [self.array(out)[batch, rows, :] for out in problem.outs]
        ks = ks if problem.reads_operands else slice(0)
        a = self.operand(problem.a, batch, rows, ks)
        bs = [self.operand(b, batch, ALL, ks).swapaxes(-1, -2) for b in problem.bs]
        if problem.program == _SCALED_SUM and self.numbers[ALPHA] == 1 and outs[0].dtype == self.compute:
            np.matmul(a, bs[0], out=outs[0])
            return
        args = [
            0 if index in problem.unread_args else self.array(arg)[batch, rows, :]
            for index, arg in enumerate(problem.args)
        ]
        results = self.evaluate(problem.program, problem.epilogue_types, [*(a @ b for b in bs), *args])
        # An output may be an argument too, and another result may still be a view of that argument.
        rounded = [
            np.array(round_to(np.asarray(result), view.dtype), copy=len(outs) > 1 or None)
            for result, view in zip(results, problem.outs, strict=True)
        ]
        for out, result in zip(outs, rounded, strict=True):
            out[...] = result
