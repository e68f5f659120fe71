"""Reductions and quantisations, as the last steps of a Program. Each marks its result for a sink.

They pass their value on, except that fp8 with a fixed scale is an element-wise quotient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmery.errors import ConfigError
from gemmery.expr.program import EACH_PART, OPS, Op, Program, register

KINDS = ("sum", "max", "min", "logsumexp", "argmax", "argmin")
"""In the order of `Kind` in kernels/epilogue/fold.cuh."""
AXES: tuple[tuple[int, ...], ...] = ((-1,), (-2,), (-2, -1))


class Reduction(NamedTuple):
    kind: str
    axes: tuple[int, ...]

    @property
    def gives_index(self) -> bool:
        return self.kind in ("argmax", "argmin")


KEYS = {
    (kind, axes): register(
        Op(f"reduce.{kind}{list(axes)}", 1, "x", lambda x: x, None, on_complex=EACH_PART if kind == "sum" else None)
    )
    for kind in KINDS
    for axes in AXES
}
_BY_KEY = {key: Reduction(*reduction) for reduction, key in KEYS.items()}

QUANTIZED_TYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "int8")
QUANTIZED_BLOCKS = (1, 128), (128, 1), (128, 128)


class Quantized(NamedTuple):
    dtype: str
    block: tuple[int, int] | None
    """None for a fixed scale, which is the op's second operand."""
    transposed: bool
    """Whether the value's transpose is what is quantised."""
    is_scale: bool = False
    is_scale_alone: bool = False
    """Whether a call's batch is empty, but its fixed scale is a scalar that must still be written."""

    @property
    def has_scales(self) -> bool:
        """Whether they are written, as the next result. int8 needs them to hold a NaN."""
        return self.block is not None or self.dtype == "int8"

    @property
    def is_elementwise(self) -> bool:
        return not (self.has_scales or self.transposed)


def saturating_quotient(x: Any, scale: Any) -> Any:
    """A finite value stays finite."""
    largest = np.finfo(x.dtype).max
    return np.where(np.isfinite(x), np.clip(x / scale, -largest, largest), x / scale)


def _quotient_in_f32(x: Any, scale: Any) -> Any:
    return saturating_quotient(np.asarray(x, np.float32), np.asarray(scale, np.float32))


def _quantizing(own: Quantized) -> Op:
    name = f"quantize.{own.dtype}{list(own.block or ())}{'.T' * own.transposed}"
    if not own.is_elementwise:
        return Op(name, 1 if own.block else 2, "x", lambda x, *_: x, None)
    cuda, headers = "any_quotient(float(x), float(y))", ("operands/quantizer.cuh",)
    return Op(name, 2, cuda, _quotient_in_f32, None, headers=headers, stored_as="Quotient<{}>")


QUANTIZING_KEYS = {
    (dtype, block, transposed): register(_quantizing(Quantized(dtype, block, transposed)))
    for dtype in QUANTIZED_TYPES
    for block in (*QUANTIZED_BLOCKS, None)
    for transposed in (False, True)
}
SCALES = register(Op("quantize.scales", 1, "x", lambda x: x, None))
"""Of the quantised value that it takes."""
_QUANTIZED_BY_KEY = {key: own for own, key in QUANTIZING_KEYS.items()}


def quantizes(program: Program) -> bool:
    for result in program.results:  # noqa: SIM110 (This runs on every call, and a generator is slower.)
        if program.steps[result][0] in _QUANTIZED_BY_KEY:
            return True
    return False


def quantized_of(program: Program) -> list[Quantized | None]:
    """For each result."""
    found: list[Quantized | None] = []
    for result in program.results:
        what, operands = program.steps[result]
        own = _QUANTIZED_BY_KEY.get(program.steps[operands[0]][0] if what == SCALES else what)
        found.append(None if own is None else Quantized(own[0], own[1], own[2], what == SCALES))
    return found


def reductions_of(program: Program) -> list[Reduction | None]:
    """For each result."""
    return [_BY_KEY.get(program.steps[result][0]) for result in program.results]


def check_last(program: Program) -> None:
    for what, operands in program.steps:
        if what in OPS and any(program.steps[operand][0] in _BY_KEY for operand in operands):
            raise ConfigError(
                "a reduced value cannot be used in further arithmetic, since it is known only once every tile is done: "
                "return it, and compute with it after the call, or pass it in the args of a second call"
            )


def unreduced(program: Program) -> Program:
    """With the values that its reductions take as its results."""
    steps = program.steps
    return Program(steps, tuple(steps[i][1][0] if steps[i][0] in _BY_KEY else i for i in program.results)).pruned()
