"""The shapes and types of a call's results, as empty tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gemmery.interop.torch.tensors import DTYPES
from gemmery.problem import quantized
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.quantization import result_shapes
from gemmery.problem.routines import routine_shapes
from gemmery.problem.shapes import output_reductions, result_shape
from gemmery.problem.signature import QUANTIZE, ROUTINE, Places, Signature
from gemmery.problem.validate import default_types
from gemmery.runtime.call import Call, input_types


def empty_results(call: Call) -> list[Tensor]:
    """From shapes that may be symbolic. The real call checks them."""
    signature, first, places = call.signature, call.inputs[0], Places.of(call.signature)
    if signature.product == QUANTIZE:
        given = () if places.scales[0] is None else call.inputs[places.scales[0]].shape
        shapes = result_shapes(signature, first.shape, given, torch.sym_max)
        types = [DTYPES[dtype_of(dtype, "dtype")] for dtype in signature.out_dtypes]
        return [first.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True)]
    if signature.product == ROUTINE:
        found = zip(routine_shapes(signature, [each.shape for each in call.inputs]), signature.out_dtypes, strict=True)
        return [first.new_empty(shape, dtype=DTYPES[dtype_of(dtype, "a type")]) for shape, dtype in found]
    defaults, results = default_types(signature, input_types(call)), []
    for output, (asked, reduction) in enumerate(zip(signature.out_dtypes, output_reductions(signature), strict=True)):
        dtype = DTYPES[defaults[output] if asked is None else dtype_of(asked, "out_dtype")]
        for own, inputs in members_of(call):
            shape = quantized.shape_of(own, output, result_shape(own, inputs, reduction), inputs, torch.sym_max)
            results.append(first.new_empty(shape, dtype=dtype))
    return results


def members_of(call: Call) -> list[tuple[Signature, list[Any]]]:
    """Each one's signature, and the shapes of its inputs."""
    signature, count = call.signature, call.members
    return [(signature.of_members([i]), [each.shape for each in call.inputs[i::count]]) for i in range(count)]
