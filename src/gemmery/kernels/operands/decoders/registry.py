"""The registry of decoders: what each kind of weight adds to a kernel's source, its parameters and its cost."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemmery.kernels.operands.loads import Load
from gemmery.kernels.parameters import DIVISOR, divisor_values
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Definitions, Provided, include, structs
from gemmery.problem.coding import FP4_MAGNITUDE_BITS, FP4_SIGN_BITS, INT4, MIDDLE, MXFP4, NVFP4, Coding
from gemmery.problem.dtypes import E4M3, E5M2, I8, DType

RECORDS = Struct("Records", offset="u64", group=DIVISOR)
"""Where a band's records start, and how many columns each serves."""


class Decoder(NamedTuple):
    header: str
    instructions: float
    """About so many for a thread's eight weights."""
    group_instructions: float = 0
    """And for each record."""
    branch_instructions: float = 0
    """What its test for scales that are not plain costs, each time that it decodes."""


_OF_CODES = {INT4: Decoder("int4", 15, 4), MXFP4: Decoder("mxfp4", 15, 3, 10), NVFP4: Decoder("nvfp4", 15, 6)}
_OF_BYTES = {I8: Decoder("bytes", 22), E4M3: Decoder("bytes", 22), E5M2: Decoder("bytes", 22)}


def instructions_of(load: Load, depth: int, fragments: int) -> float:
    if not load.coding:
        return _OF_BYTES[load.source].instructions
    own = _OF_CODES[load.coding.format]
    records = 16 / math.gcd(load.coding.group, depth)
    return own.instructions + own.group_instructions * records + own.branch_instructions / fragments


def _digits(bits: tuple[int, ...]) -> int:
    return sum(bit << 4 * place for place, bit in enumerate(bits))


def provided_for(load: Load, element: DType, depth: int, more: Definitions) -> Provided:
    """`Decoding`, `Decoder` and `Group`, for warps that take `depth` at a time along K."""
    if not (coding := load.coding):
        header = include(f"operands/decoders/{_OF_BYTES[load.source].header}.cuh")
        return structs(Decoding={"Element": element, **more}) | {"Decoder": header}
    constants: Definitions = {
        "Element": element,
        "Scale": coding.scale,
        "ZEROS": coding.zeros,
        "MIDDLE": MIDDLE,
        "GRAIN": math.gcd(coding.group, depth),
        "RECORD_BYTES": coding.record_bytes,
        "MAGNITUDE_BITS": _digits(FP4_MAGNITUDE_BITS),
        "SIGN_BITS": _digits(FP4_SIGN_BITS),
        **more,
    }
    group = include(f"operands/decoders/{_OF_CODES[coding.format].header}.cuh")
    return structs(Decoding=constants) | {"Decoder": include("operands/decoders/nibbles.cuh"), "Group": group}


def records_values(coding: Coding, columns: int) -> dict[str, Any]:
    return {"offset": coding.codes_bytes(columns), "group": divisor_values(coding.group)}
