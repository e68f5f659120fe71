"""Symmetric results, of which only the lower triangle is computed: promised by the caller, or seen in the call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmery.errors import ConfigError, ShapeError
from gemmery.expr.operators import CONJUGATE
from gemmery.expr.program import Program
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import Problem
from gemmery.problem.signature import GROUPED, Places, Signature


def is_own_transpose(signature: Signature, layouts: Sequence[Any], addresses: Sequence[int]) -> bool:
    """Whether the one B is A's transpose in the same memory, and is scaled and mapped alike, conjugation aside."""
    if len(signature.operands) != 2 or signature.product == GROUPED or signature.gathers or signature.is_coded:
        return False

    def mirror(one: int | None, other: int | None) -> bool:
        if one is None or other is None or addresses[one] != addresses[other] or len(layouts[one].shape) < 2:
            return False
        x, y = layouts[one], layouts[other]
        is_transposed = (_swapped(x.shape), _swapped(x.strides)) == (tuple(y.shape), tuple(y.strides))
        return is_transposed and _in_memory(x.dtype) == _in_memory(y.dtype)

    places, (a, b) = Places.of(signature), signature.operands
    uniform = all(place is None or set(layouts[place].shape[-2:]) <= {1} for place in places.scales)
    alike = a.function == b.function or (_only_conjugates(a.function) and _only_conjugates(b.function))
    return mirror(*places.operands) and alike and (uniform or mirror(*places.scales))


def _in_memory(dtype: Any) -> str:
    return dtype.plain.name if type(dtype) is DType else str(dtype).removeprefix("torch.")


def _only_conjugates(function: Program | None) -> bool:
    return function is None or (function.results == (1,) and function.steps[1][0] == CONJUGATE)


def _swapped(sizes: Sequence[int]) -> tuple[int, ...]:
    return *sizes[:-2], sizes[-1], sizes[-2]


def as_promised(problem: Problem, result: tuple[int, ...], has_vector: bool) -> Problem:
    if problem.product.reductions:
        raise ConfigError("a reduction needs every element, and symmetric=True computes half: leave symmetric= out")
    if problem.product.cuts_rows:
        raise ConfigError("groups of rows have no symmetric result: leave symmetric= out")
    if has_vector or problem.m != problem.n:
        raise ShapeError(f"symmetric=True needs square matrices, but the result has shape {result}")
    if problem.batch_invariant:
        raise ConfigError("a symmetric result copies each row from the others, so it cannot be batch invariant")
    return _mirrored(problem, swaps=False)  # The transposed product's lower triangle is the caller's upper one.


def where_seen(problem: Problem, arguments: int, is_hermitian: bool) -> Problem:
    """For A times its own transpose. The first so many args are the caller's, and the rest are the scales."""
    read = [arg for index, arg in enumerate(problem.args[:arguments]) if index not in problem.unread_args]
    if (
        problem.batch_invariant
        or problem.product.reductions
        or problem.m < 2
        or any(arg.strides[-2:] != (0, 0) for arg in read)
        or not (is_hermitian or problem.a.function == problem.bs[0].function)
    ):
        return problem
    if is_hermitian:
        return replace(problem, product=replace(_mirrored(problem).product, sink="pairs"))
    # Elsewhere, elements that mirror each other meet their pieces or their scales in different orders.
    scaled = len(problem.args) > arguments or problem.a.scale is not None
    in_pieces = problem.precision == "bf16x6" or problem.is_induced
    return _mirrored(problem, equivalent=None if scaled or in_pieces else problem.product)


def _mirrored(problem: Problem, **fields: Any) -> Problem:
    """A column-major output holds the same bytes as a row-major one."""
    product = replace(
        problem.product, tiling="triangular", sink="mirror", stacks_rows=False, is_symmetric=True, **fields
    )
    outs = tuple(out.transposed if out.inner_axis == -2 else out for out in problem.outs)
    return replace(problem, product=product, outs=outs)
