"""A call as PyTorch's tracers see it: a string, and the shapes of its results.

A custom op takes no callables. So a call's Form and Config travel as a string, with its epilogue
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

from gemmery.arithmetic import ceil_div
from gemmery.call import Call
from gemmery.epilogue.derivative import Rule
from gemmery.epilogue.program import Program
from gemmery.frameworks.torch import DTYPES
from gemmery.gradients import Tape
from gemmery.planning.config import Config
from gemmery.problem.dtypes import dtype_of, result_type
from gemmery.problem.form import Form, OperandForm

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_BUILD = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
"""torch.compile keeps backward passes on disk, under the forward graph. This tells other versions' apart."""


def encode(call: Call, tape: Tape | None = None) -> str:
    """Dynamo traces this, and folds it to a constant."""
    form, config = call.form, call.config

    def plain(program: Program | None) -> Any:
        return None if program is None else (program.steps, program.results)

    def name(dtype: Any) -> str:
        return f"{dtype}" if isinstance(dtype, (str, torch.dtype)) else dtype_of(dtype, "out_dtype").name

    operands = tuple((each.scale_array, each.scale_number, plain(each.function)) for each in form.operands)
    out_dtypes = tuple(None if each is None else name(each) for each in form.out_dtypes)
    fields = (form.product, operands, plain(form.epilogue), *form[3:8], out_dtypes, *form[9:])
    recorded = None if tape is None else (tuple((r.op, r.operands, plain(r.partials)) for r in tape.rules), tape.needed)
    return f"{(fields, None if config is None else tuple(config.given().items()), recorded, _BUILD)}"


@lru_cache(maxsize=4096)
def decode(description: str) -> tuple[Form, Config | None, Tape | None]:
    (product, operands, epilogue, *rest), config, recorded, _ = ast.literal_eval(description)
    operands = tuple(OperandForm(array, number, steps and Program(*steps)) for array, number, steps in operands)
    form = Form(product, operands, epilogue and Program(*epilogue), *rest)
    tape = recorded and Tape(tuple(Rule(op, at, Program(*steps)) for op, at, steps in recorded[0]), recorded[1])
    return form, None if config is None else Config(**dict(config)), tape


def empty_results(call: Call) -> list[Tensor]:
    """From shapes that may be symbolic. The real call checks them."""
    form, inputs, members = call.form, call.inputs, call.members
    if form.product == "quantize":
        return _empty_quantization(form, inputs)
    first_b = members * (1 + form.operands[0].scale_array)
    default = result_type(dtype_of(inputs[0].dtype, "a"), dtype_of(inputs[first_b].dtype, "b"))
    shapes = [_result_shape(call, a, b) for a, b in zip(inputs[:members], inputs[first_b:], strict=False)]
    types = [DTYPES[default if dtype is None else dtype_of(dtype, "out_dtype")] for dtype in form.out_dtypes]
    return [inputs[0].new_empty(shape, dtype=dtype) for dtype in types for shape in shapes]


def _result_shape(call: Call, a: Tensor, b: Tensor) -> tuple[Any, ...]:
    form, matrix = call.form, (*a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
    if form.product == "matmul":
        return *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *matrix
    if form.product == "ragged_matmul" and b.dim() == 2:
        return call.inputs[form.roles().index("ends")].shape[0], *matrix
    return (form.partitions[0], *matrix) if form.partitions else matrix


def _empty_quantization(form: Form, inputs: list[Tensor]) -> list[Tensor]:
    def blocks(extent: Any, side: int | None) -> Any:
        return 1 if side is None or side == -1 else torch.sym_max(1, ceil_div(extent, side))

    x, given = inputs[0], inputs[-1]
    grid = (*x.shape[:-2], *map(blocks, x.shape[-2:], form.block)) if form.block else ()
    if len(inputs) > 1 and given.dim() == x.dim():
        grid = (*x.shape[:-2], *given.shape[-2:])
    types = [DTYPES[dtype_of(dtype, "dtype")] for dtype in form.out_dtypes]
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in zip((x.shape, grid), types, strict=False)]
