"""Routines: the small kernels, beside the products, that gemmery's own layers launch. kernels/routines/ has them.

Only those layers call them, with arrays that they have checked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmery.errors import ShapeError
from gemmery.expr.program import Program
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.map_quantize import quantized_shapes, tiled_shapes
from gemmery.problem.problem import MAX_EXTENT
from gemmery.problem.products.base import Shape
from gemmery.problem.signature import Signature
from gemmery.problem.view import View

COLUMN_SUMS, ROUTE, COMBINE = "column sums", "route", "combine"
ROW_DOTS, SOFTMAX_GRADIENT = "row dots", "softmax gradient"
GROUP_TILES, MAP_QUANTIZE = "group tiles", "map and quantise"

_SHAPES: dict[str, Callable[..., Sequence[Shape]]] = {
    COLUMN_SUMS: lambda x: [x[1:]],
    ROUTE: lambda ids, weights, experts: [(ids[0] * ids[1],), ids, (experts,), (ids[0] * ids[1], 1)],
    COMBINE: lambda rows, places: [(places[0], rows[1])],
    ROW_DOTS: lambda x, w, picks: [picks],
    GROUP_TILES: tiled_shapes,
    MAP_QUANTIZE: quantized_shapes,
}
"""From those of the inputs, and then the settings. A routine that works in place is given its outputs instead."""
_FLAT = (ROUTE, COMBINE)
"""Their kernels know no strides."""


def routine_shapes(signature: Signature, inputs: Sequence[Shape]) -> list[tuple[Any, ...]]:
    """Of the outputs. Sizes may be symbolic."""
    name, *settings = signature.block or ()
    return [tuple(shape) for shape in _SHAPES[name](*inputs, *settings)]


class Routine(NamedTuple):
    name: str
    inputs: tuple[View, ...]
    outs: tuple[View, ...]
    settings: tuple[Any, ...] = ()
    program: Program | None = None
    numbers: int = 0
    """How many the program takes."""

    @staticmethod
    def of(signature: Signature, inputs: tuple[View, ...]) -> Routine:
        inputs, given = inputs[: signature.args], inputs[signature.args :]
        name, *settings = signature.block or ()
        if name in _FLAT and any(view.strides != View.packed(0, view.dtype, view.shape).strides for view in inputs):
            raise ShapeError(f"the routine {name!r} takes packed arrays")
        if name == ROUTE and (pairs := math.prod(inputs[0].shape)) > MAX_EXTENT:
            raise ShapeError(f"tokens times choices is {pairs:,}, and the limit is {MAX_EXTENT:,}: pass fewer tokens")
        if name not in _SHAPES:
            return Routine(name, inputs, given)
        outs = zip(signature.out_dtypes, routine_shapes(signature, [view.shape for view in inputs]), strict=True)
        packed = [
            View.packed(i, dtype_of(dtype, "a type"), shape) for i, (dtype, shape) in enumerate(outs, len(inputs))
        ]
        return Routine(name, inputs, tuple(packed), tuple(settings), signature.epilogue, signature.numbers)
