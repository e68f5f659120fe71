"""Gradients through gathers and reductions: those of a plain product, with one more step before or after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmery import ops, reduce
from gemmery.expr.reductions import Reduction, unreduced
from gemmery.interop.backward import Backward, Column, Library, columns_of
from gemmery.problem.complex_values import complex_results, linear_type
from gemmery.problem.dtypes import complex_type, compute_type
from gemmery.problem.shapes import output_reductions
from gemmery.problem.signature import Places, Signature
from gemmery.runtime.call import Call, input_types


def without_reductions(call: Call) -> Call:
    """It gives the values that would be reduced, unrounded."""
    signature, inputs = call.signature, input_types(call)
    assert signature.epilogue
    wide = compute_type(linear_type(signature, inputs))
    results = zip(output_reductions(signature), signature.out_dtypes, complex_results(signature, inputs), strict=True)
    types = tuple(
        (complex_type(wide) if is_complex else wide).name if own else dtype for own, dtype, is_complex in results
    )
    return call._replace(signature=signature._replace(epilogue=unreduced(signature.epilogue), out_dtypes=types))


def before_reductions(library: Library, call: Call, of_results: Sequence[Any]) -> list[Any]:
    """The gradients of the results of `without_reductions`. Equal maxima share theirs, as in torch.amax and jnp.max."""
    plain, found, values = without_reductions(call), columns_of(of_results, call.members), None
    passes = Backward(library, plain, columns_of(call.inputs, call.members))
    for index, reduction in enumerate(output_reductions(call.signature)):
        if reduction is None:
            continue
        given = found[index]
        if reduction.gives_index or all(each is None for each in given):
            found[index] = [None] * call.members
            continue
        values = values or library.run(plain._replace(numbers=plain.numbers[: plain.signature.numbers]))
        matrices = columns_of(values, call.members)[index]
        found[index] = _before(passes, reduction, matrices, given)
    return [each for column in found for each in column]


def _before(passes: Backward, reduction: Reduction, matrices: Column, given: Column) -> Column:
    (kind, axes), shape, dtype = reduction, matrices[0].shape, matrices[0].dtype
    spread = (..., None, slice(None)) if axes == (-2,) else (..., *[None] * len(axes))

    def folded(function: Any, *args: Column) -> Column:
        (column,) = passes.over_results(lambda _, *x: function(*x), args, shape, (dtype,))
        return column

    def kept(column: Column) -> Column:
        return [each[spread] for each in column]

    unused = kept(folded(lambda x: reduce.sum(x, axes), matrices)) if any(each is None for each in given) else []
    gradient = [passes.library.zeros_like(unused[i]) if each is None else each[spread] for i, each in enumerate(given)]
    if kind == "sum":
        return folded(lambda g: g, gradient)
    result = kept(folded(lambda x: getattr(reduce, kind)(x, axes), matrices))
    if kind == "logsumexp":
        return folded(lambda g, x, y: g * ops.exp(x - y), gradient, matrices, result)
    ties = kept(folded(lambda x, y: reduce.sum(x == y, axes), matrices, result))
    return folded(lambda g, x, y, count: g * (x == y) / count, gradient, matrices, result, ties)


def without_gathers(signature: Signature) -> Signature:
    return signature._replace(operands=tuple(own._replace(gathered=0) for own in signature.operands))


def gathered_places(call: Call) -> dict[int, tuple[int, int]]:
    """For each gathered input, the place of its index and the axis."""
    places, count = Places.of(call.signature), call.members
    return {
        at * count + member: (index * count + member, own.gathered)
        for own, at, index in zip(call.signature.operands, places.operands, places.indices, strict=True)
        if index is not None
        for member in range(count)
    }


def along(axis: int, function: Any, matrix: Any, *rest: Any) -> Any:
    """Applies a function of rows to the rows (-2) or to the columns (-1)."""
    return function(matrix, *rest) if axis == -2 else function(matrix.mT, *rest).mT
