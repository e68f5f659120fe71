"""Which of a call's values are complex, and the problem that has their parts in their place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.expr.complex_parts import complex_steps, in_parts
from gemmery.expr.operators import CONJUGATE
from gemmery.expr.program import INPUT, Program
from gemmery.problem.dtypes import DType, complex_type, promoted_type
from gemmery.problem.limits import MAX_BS
from gemmery.problem.problem import MAX_EXTENT, Operand, Problem
from gemmery.problem.signature import Places, Signature
from gemmery.problem.view import View

Entry = TypeVar("Entry")
_IDENTITY = Program(((INPUT, (0,)),), (0,))
CONJUGATING = Program(((INPUT, (0,)), (CONJUGATE, (0,))), (1,))
CONJUGATED_PARTS = in_parts(CONJUGATING, (True,), (True,))
"""The function of an operand that is only conjugated."""


def linear_type(signature: Signature, inputs: Sequence[DType]) -> DType:
    """Of the operands of alpha·A·B + beta·C, if they all had one. `inputs` has the types of one member's arrays."""
    places = Places.of(signature)
    promoted = promoted_type(inputs[places.operands[0]], inputs[places.operands[1]])
    is_complex = signature.complex_factors or (places.c is not None and inputs[places.c].part)
    return complex_type(promoted) if is_complex else promoted


def complex_inputs(signature: Signature, inputs: Sequence[DType]) -> tuple[int, ...]:
    """Those of the caller's epilogue."""
    types = [linear_type(signature, inputs)] * (len(signature.operands) - 1)
    types += [inputs[place] for place in Places.of(signature).args]
    return tuple([index for index, dtype in enumerate(types) if dtype.part])


def complex_results(signature: Signature, inputs: Sequence[DType]) -> list[bool]:
    own, program = complex_inputs(signature, inputs), signature.epilogue
    if program is None:
        return [0 in own] * len(signature.out_dtypes)
    steps = complex_steps(program, own)
    return [steps[result] for result in program.results]


def parts_of(view: View) -> list[View]:
    """A real view is its only part."""
    if not (part := view.dtype.part):
        return [view]
    real = view._replace(dtype=part, strides=tuple(2 * stride for stride in view.strides))
    return [real, real._replace(offset=view.offset + part.size)]


def _in_parts(operand: Operand) -> Operand:
    """Any conjugation moves into its function."""
    dtype, function = operand.view.dtype, operand.function
    is_complex, is_conjugated = dtype.part is not None, dtype.conjugate_of is not None
    if function == CONJUGATING:
        function, is_conjugated = None, is_complex and not is_conjugated
    if function and not is_complex and complex_steps(function, ())[function.results[0]]:
        raise DTypeError(f"Mapped's function gives a complex value, which cannot be rounded to {dtype}: convert first")
    if function or is_conjugated:
        function = in_parts(function or _IDENTITY, (is_complex,), (is_complex,), frozenset([0] * is_conjugated))
    return operand._replace(view=operand.view._replace(dtype=dtype.plain), function=function)


def _check_limits(problem: Problem) -> None:
    """A complex product is a real one with twice the Bs and twice the K."""
    if len(problem.bs) > MAX_BS // 2:
        raise ConfigError(f"this call has {len(problem.bs)} complex Bs, and the limit is {MAX_BS // 2}: make several")
    if problem.k > MAX_EXTENT // 2:
        raise ShapeError(f"K is {problem.k:,}, and the limit for complex types is {MAX_EXTENT // 2:,}: sum it in parts")


def problem_in_parts(problem: Problem) -> Problem:
    """With real outputs and arguments, and a real program."""
    is_complex, product, products = problem.element.part is not None, problem.product, len(problem.bs)
    if is_complex:
        _check_limits(problem)
    outs, args = (tuple(view.dtype.part is not None for view in views) for views in (problem.outs, problem.args))
    conjugated = frozenset(products + index for index, arg in enumerate(problem.args) if arg.dtype.conjugate_of)

    def doubled(entries: Sequence[Entry], flags: Sequence[bool]) -> tuple[Entry, ...]:
        return tuple(entry for entry, flag in zip(entries, flags, strict=False) for _ in range(1 + flag))

    def moved(indices: frozenset[int], flags: Sequence[bool]) -> frozenset[int]:
        return frozenset(new for new, old in enumerate(doubled(range(len(flags)), flags)) if old in indices)

    by_output = {"reductions": doubled(product.reductions, outs), "quantized": doubled(product.quantized, outs)}
    return replace(
        problem,
        product=replace(product, in_tiles=moved(product.in_tiles, outs), **by_output),  # type: ignore[arg-type]
        a=_in_parts(problem.a),
        bs=doubled(list(map(_in_parts, problem.bs)), [is_complex] * products),
        outs=tuple(part for view in problem.outs for part in parts_of(view)),
        args=tuple(part for view in problem.args for part in parts_of(view)),
        program=in_parts(problem.program, (is_complex,) * products + args, outs, conjugated),
        unread_args=moved(problem.unread_args, args),
    )


def is_hermitian(signature: Signature, problem: Problem) -> bool:
    """For a problem in parts whose A and B are one matrix in memory."""
    is_plain = signature.epilogue is None and not signature.complex_factors and signature.zero_beta
    return is_plain and {problem.a.function, problem.bs[0].function} == {None, CONJUGATED_PARTS}
