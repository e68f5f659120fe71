"""A quantised result is one Scaled to the caller, and one output or two to everything else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from gemmery.errors import ConfigError, DTypeError
from gemmery.expr.program import INPUT, OPS, Program
from gemmery.expr.reductions import quantized_of
from gemmery.problem.dtypes import F32, dtype_of
from gemmery.problem.operands import Scaled
from gemmery.problem.quantized import fixed_scale, scale_place
from gemmery.problem.shapes import result_shape

if TYPE_CHECKING:
    from gemmery.runtime.call import Call

Entry = TypeVar("Entry")


def by_result(program: Program, by_output: Sequence[Entry]) -> list[Entry]:
    """Without the entries of scales."""
    return [each for each, own in zip(by_output, quantized_of(program), strict=True) if not (own and own.is_scale)]


def check_scales(program: Program, products: int) -> None:
    for output, own in enumerate(quantized_of(program)):
        if own and not own.block:
            what, index = fixed_scale(program, output)
            if what in OPS or (what == INPUT and index < products):
                raise ConfigError("a fixed scale must be a number, or one of args as it is: compute it before the call")


def output_types(program: Program, asked: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, ...]:
    """From a type or None for each result. For each output, `shared` has the type of one that is not quantised."""
    found, result = [], -1
    for own, default in zip(quantized_of(program), shared, strict=True):
        if own and own.is_scale:
            found.append(F32.name)
            continue
        result += 1
        if own and asked[result] is not None and dtype_of(asked[result], "out_dtype").name != own.dtype:
            raise DTypeError(f"out_dtype is {asked[result]}, but that result is quantised to {own.dtype}: give None")
        found.append(own.dtype if own else default if asked[result] is None else asked[result])
    return tuple(found)


def output_arrays(program: Program, outs: Sequence[Any]) -> list[Any]:
    found = []
    for own, out in zip(by_result(program, quantized_of(program)), outs, strict=True):
        if own and own.transposed:
            raise ConfigError("a transposed copy has rows that are padded for it: leave out= or with_transpose= out")
        if own and type(out) is not Scaled:
            raise DTypeError(f"a quantised result takes out=gm.Scaled(values, scale), not a {type(out).__name__}")
        found += [out] if not own else [out.values, out.scale] if own.has_scales else [out.values]
    return found


def results_of(call: Call, member: int, outs: Sequence[Any]) -> list[Any]:
    """From the outputs of one member."""
    signature, inputs, found = call.signature, call.inputs[member :: call.members], []
    assert signature.epilogue is not None
    for output, own in enumerate(quantized_of(signature.epilogue)):
        if not own:
            found.append(outs[output])
        elif not own.is_scale:
            values, scale = outs[output], outs[output + 1] if own.has_scales else _given(call, inputs, output)
            if own.transposed:
                rows = result_shape(signature.of_members([member]), [each.shape for each in inputs], None)[-2]
                values, scale = values[..., :rows], scale if own.has_scales else Scaled(None, scale).mT.scale
            found.append(Scaled(values, scale))
    return found


def _given(call: Call, inputs: Sequence[Any], output: int) -> Any:
    assert call.signature.epilogue is not None
    place = scale_place(call.signature, output)
    return call.numbers[fixed_scale(call.signature.epilogue, output)[1]] if place is None else inputs[place]
