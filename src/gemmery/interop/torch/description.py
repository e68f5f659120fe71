"""A call as PyTorch's tracers see it: a string.

A custom op takes no callables. So a call's Signature and Config travel as a string, with its epilogue
already traced to a program, and its numbers travel as a list.
"""

from __future__ import annotations

import ast
import hashlib
import operator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from gemmery.expr.derivative import Rule
from gemmery.expr.program import Program
from gemmery.interop.gradients import Tape
from gemmery.kernels.config import Config
from gemmery.problem.coding import Coding
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.signature import CodedSignature, OperandSignature, Signature, changed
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

    def coded(own: CodedSignature | None) -> Any:
        if own is None:
            return None
        # Dynamo may have made these numbers symbolic, and `index` fixes them.
        coding = own.coding.format, operator.index(own.coding.group), own.coding.scale.name, own.coding.zeros
        shapes = tuple([(operator.index(rows), operator.index(columns)) for rows, columns in own.shapes])
        return coding, shapes, own.transposed, own.ordered, own.shares_order

    plainly = changed(
        signature,
        operands=tuple(
            (each.scale_array, each.scale_number, plain(each.function), each.gathered, coded(each.coded))
            for each in signature.operands
        ),
        epilogue=plain(signature.epilogue),
        out_dtypes=tuple(None if each is None else name(each) for each in signature.out_dtypes),
    )
    fields = tuple([(field, getattr(plainly, field)) for field in Signature._fields])
    recorded = None if tape is None else (tuple((r.op, r.operands, plain(r.partials)) for r in tape.rules), tape.needed)
    return f"{(fields, None if config is None else tuple(config.given().items()), recorded, _BUILD)}"


def _coded(coding: tuple[Any, ...], *rest: Any) -> CodedSignature:
    format, group, scale, zeros = coding
    return CodedSignature(Coding(format, group, dtype_of(scale, "a scale"), zeros), *rest)


@lru_cache(maxsize=4096)
def decode(description: str) -> tuple[Signature, Config | None, Tape | None]:
    fields, config, recorded, _ = ast.literal_eval(description)
    plainly = dict(fields)
    operands = tuple(
        OperandSignature(array, number, steps and Program(*steps), axis, coded and _coded(*coded))
        for array, number, steps, axis, coded in plainly["operands"]
    )
    plainly.update(operands=operands, epilogue=plainly["epilogue"] and Program(*plainly["epilogue"]))
    signature = Signature(**plainly)
    tape = recorded and Tape(tuple(Rule(op, at, Program(*steps)) for op, at, steps in recorded[0]), recorded[1])
    return signature, None if config is None else Config(**dict(config)), tape
