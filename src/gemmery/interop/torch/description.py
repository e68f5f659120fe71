"""A call as PyTorch's tracers see it: a string, and the shapes of its results.

A custom op takes no callables. So a call's Signature and Config travel as a string, with its epilogue
already traced to a program, and its numbers travel as a list.
"""

from __future__ import annotations

import ast
import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gemmery.expr.derivative import Rule
from gemmery.expr.program import Program
from gemmery.interop.gradients import Tape
from gemmery.interop.torch.tensors import DTYPES
from gemmery.kernels.config import Config
from gemmery.problem.dtypes import dtype_of, result_type
from gemmery.problem.quantization import scale_shape
from gemmery.problem.reduced import default_type
from gemmery.problem.routines import routine_shapes
from gemmery.problem.shapes import output_reductions, result_shape
from gemmery.problem.signature import QUANTIZE, ROUTINE, OperandSignature, Places, Signature, changed
from gemmery.runtime.call import Call

_SOURCES = sorted(Path(__file__).parents[2].rglob("*.py"))
_BUILD = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
"""torch.compile keeps backward passes on disk, under the forward graph. This tells other versions' apart."""


def encode(call: Call, tape: Tape | None = None) -> str:
    """Dynamo traces this, and folds it to a constant."""
    signature, config = call.signature, call.config

    def plain(program: Program | None) -> Any:
        return None if program is None else (program.steps, program.results)

    def name(dtype: Any) -> str:
        return f"{dtype}" if isinstance(dtype, (str, torch.dtype)) else dtype_of(dtype, "out_dtype").name

    plainly = changed(
        signature,
        operands=tuple(
            (each.scale_array, each.scale_number, plain(each.function), each.gathered) for each in signature.operands
        ),
        epilogue=plain(signature.epilogue),
        out_dtypes=tuple(None if each is None else name(each) for each in signature.out_dtypes),
    )
    fields = tuple([(field, getattr(plainly, field)) for field in Signature._fields])
    recorded = None if tape is None else (tuple((r.op, r.operands, plain(r.partials)) for r in tape.rules), tape.needed)
    return f"{(fields, None if config is None else tuple(config.given().items()), recorded, _BUILD)}"


@lru_cache(maxsize=4096)
def decode(description: str) -> tuple[Signature, Config | None, Tape | None]:
    fields, config, recorded, _ = ast.literal_eval(description)
    plainly = dict(fields)
    operands = tuple(
        OperandSignature(array, number, steps and Program(*steps), axis)
        for array, number, steps, axis in plainly["operands"]
    )
    plainly.update(operands=operands, epilogue=plainly["epilogue"] and Program(*plainly["epilogue"]))
    signature = Signature(**plainly)
    tape = recorded and Tape(tuple(Rule(op, at, Program(*steps)) for op, at, steps in recorded[0]), recorded[1])
    return signature, None if config is None else Config(**dict(config)), tape


def empty_results(call: Call) -> list[Tensor]:
    """From shapes that may be symbolic. The real call checks them."""
    signature, first, places = call.signature, call.inputs[0], Places.of(call.signature)
    if signature.product == QUANTIZE:
        given = () if places.scales[0] is None else call.inputs[places.scales[0]].shape
        shapes = first.shape, scale_shape(first.shape, signature.block, given, torch.sym_max)
        types = [DTYPES[dtype_of(dtype, "dtype")] for dtype in signature.out_dtypes]
        return [first.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=False)]
    if signature.product == ROUTINE:
        found = zip(routine_shapes(signature, [each.shape for each in call.inputs]), signature.out_dtypes, strict=True)
        return [first.new_empty(shape, dtype=DTYPES[dtype_of(dtype, "a type")]) for shape, dtype in found]
    b, results = call.inputs[places.operands[1] * call.members], []
    whole = result_type(dtype_of(first.dtype, "a"), dtype_of(b.dtype, "b"))
    for asked, reduction in zip(signature.out_dtypes, output_reductions(signature), strict=True):
        dtype = DTYPES[default_type(whole, reduction) if asked is None else dtype_of(asked, "out_dtype")]
        results += [first.new_empty(result_shape(signature, own, reduction), dtype=dtype) for own in shapes_of(call)]
    return results


def shapes_of(call: Call) -> list[list[Any]]:
    """Of each member's inputs."""
    return [[each.shape for each in call.inputs[member :: call.members]] for member in range(call.members)]
