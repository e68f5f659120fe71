"""The shapes of a call's results, for tracers. Sizes may be symbolic, and nothing is checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmery.expr.reductions import Reduction, reductions_of
from gemmery.problem import reduced
from gemmery.problem.operands import gathered_shape
from gemmery.problem.products.base import Shape
from gemmery.problem.products.registry import product_of
from gemmery.problem.signature import Places, Signature


def operand_shapes(signature: Signature, inputs: Sequence[Shape]) -> list[Shape]:
    """Of A and of the first B, from the signature and the inputs' shapes of one member."""
    places = Places.of(signature)
    found = zip(signature.operands[:2], places.operands, places.indices, strict=False)
    a, b = [inputs[at] if i is None else gathered_shape(inputs[at], inputs[i], own.gathered) for own, at, i in found]
    coded = signature.operands[1].coded
    return [a, b if coded is None else coded.shape_of(b)]


def output_reductions(signature: Signature) -> Sequence[Reduction | None]:
    return [None] * len(signature.out_dtypes) if signature.epilogue is None else reductions_of(signature.epilogue)


def result_shape(signature: Signature, inputs: Sequence[Shape], reduction: Reduction | None) -> tuple[Any, ...]:
    (a, b), place = operand_shapes(signature, inputs), Places.of(signature).ends
    product, ends = product_of(signature, b), () if place is None else inputs[place]
    return reduced.shape_of(product, product.result_shape(a, b, ends), ends, reduction)
