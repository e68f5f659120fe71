"""The moduli of the residue scheme, and the tables that its kernels take."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from gemmery.kernels.source import define_struct
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import C64, C128, F64, DType

_REAL = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199)
_WITH_ROOTS = (241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149, 137, 113, 109, 101)
"""In each, -1 has a square root."""
MODULI = {F64: _REAL, C128: _WITH_ROOTS, C64: _WITH_ROOTS[:7]}
"""The fewest with which normal data has no more error than it has in the type's own arithmetic."""
LIMB_BITS = 38
"""A sum of 15 limbs, each times 9 bits, is exact in a double."""


class Table(NamedTuple):
    kind: str
    values: tuple[int | float, ...]


def product_of(element: DType) -> int:
    return math.prod(MODULI[element])


def _roots(element: DType) -> list[int]:
    return [next(j for j in range(p) if (j * j + 1) % p == 0) for p in MODULI[element]] if element.part else []


def _struct(constants: dict[str, int], tables: dict[str, Table]) -> str:
    """Device code can index a constant array only inside a function."""
    functions = []
    for name, (kind, values) in tables.items():
        listed = ", ".join(f"{each}u" if kind == "u32" else float(each).hex() for each in values)
        body = f"  constexpr {kind} all[] = {{{listed}}};\n  return all[i];\n"
        functions.append(f"static DEVICE {kind} {name}(int i) {{\n{body}}}")
    return define_struct("Own", constants, functions)


def _word(values: Iterable[int]) -> int:
    return sum(value << 8 * index for index, value in enumerate(values))


@cache
def cutting_tables(element: DType) -> str:
    """For residues.cuh. Tables go by modulus, then by part, then by word."""
    moduli, words, roots = MODULI[element], (element.part or element).size // 4, _roots(element)
    units = [(p, unit) for i, p in enumerate(moduli) for unit in (1, *roots[i : i + 1])]
    bias = 1 << 32 * words - 1
    weights = [
        _word(unit * 256 ** (4 * word + byte) % p for byte in range(4)) for p, unit in units for word in range(words)
    ]
    tables = {
        "modulus": Table("u32", moduli),
        "reciprocal": Table("u32", tuple(round(2**32 / p) for p in moduli)),
        "weights": Table("u32", tuple(weights)),
        "unbias": Table("u32", tuple(-unit * bias % p for p, unit in units)),
    }
    return _struct({"COUNT": len(moduli), "WORDS": words}, tables)


@cache
def combining_tables(element: DType) -> str:
    """For combine.cuh. Weights go by part, then by modulus, then by limb, the lowest first."""
    moduli, whole = MODULI[element], product_of(element)
    count = ceil_div(whole.bit_length(), LIMB_BITS)

    def limbs(value: int) -> list[int]:
        return [value >> LIMB_BITS * limb & (1 << LIMB_BITS) - 1 for limb in range(count)]

    # With U = (a + j·b)(c + j·d) and V = (a - j·b)(c - j·d), the parts are (U + V) / 2 and (U - V) / 2j.
    divisors = [[2] * len(moduli), [2 * j for j in _roots(element)]] if element.part else [[1] * len(moduli)]
    weights = [
        limb
        for of_part in divisors
        for p, divisor in zip(moduli, of_part, strict=True)
        for limb in limbs(whole // p * pow(whole // p * divisor, -1, p))
    ]
    tables = {
        "modulus": Table("u32", moduli),
        "weight": Table("double", tuple(weights)),
        "product": Table("double", tuple(limbs(whole))),
        "reciprocal": Table("double", tuple(2 ** (LIMB_BITS * limb) / whole for limb in range(count))),
    }
    constants = {"COUNT": len(moduli), "PARTS": len(divisors), "LIMBS": count, "LIMB_BITS": LIMB_BITS}
    return _struct(constants, tables)
