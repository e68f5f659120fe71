"""Symmetric results, of which only the lower triangle is computed: promised by the caller, or seen in the call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmery.errors import ConfigError, ShapeError
from gemmery.problem.problem import Problem
from gemmery.problem.signature import GROUPED, Places, Signature


def is_own_transpose(signature: Signature, layouts: Sequence[Any], addresses: Sequence[int]) -> bool:
    """Whether the one B is A's transpose in the same memory, and is scaled and mapped alike."""
    if len(signature.operands) != 2 or signature.product == GROUPED or signature.gathers or signature.is_coded:
        return False

    def mirror(one: int | None, other: int | None) -> bool:
        if one is None or other is None or addresses[one] != addresses[other] or len(layouts[one].shape) < 2:
            return False
        x, y = layouts[one], layouts[other]
        return bool((x.dtype, _swapped(x.shape), _swapped(x.strides)) == (y.dtype, tuple(y.shape), tuple(y.strides)))

    places, (a, b) = Places.of(signature), signature.operands
    uniform = all(place is None or set(layouts[place].shape[-2:]) <= {1} for place in places.scales)
    return mirror(*places.operands) and a.function == b.function and (uniform or mirror(*places.scales))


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


def where_seen(problem: Problem, arguments: int) -> Problem:
    """For A times its own transpose. The first so many args are the caller's, and the rest are the scales."""
    read = [arg for index, arg in enumerate(problem.args[:arguments]) if index not in problem.unread_args]
    if (
        problem.batch_invariant
        or problem.product.reductions
        or problem.m < 2
        or any(arg.strides[-2:] != (0, 0) for arg in read)
    ):
        return problem
    # Elsewhere, elements that mirror each other meet their pieces or their scales in different orders.
    scaled = len(problem.args) > arguments or problem.a.scale is not None
    return _mirrored(problem, equivalent=None if scaled or problem.precision == "bf16x6" else problem.product)


def _mirrored(problem: Problem, **fields: Any) -> Problem:
    """A column-major output holds the same bytes as a row-major one."""
    product = replace(
        problem.product, tiling="triangular", sink="mirror", stacks_rows=False, is_symmetric=True, **fields
    )
    outs = tuple(out.transposed if out.inner_axis == -2 else out for out in problem.outs)
    return replace(problem, product=product, outs=outs)
