"""Element types, and the rules for how they combine."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gemmery.errors import DTypeError


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    short: str
    cuda: str
    size: int
    part: "DType | None" = None
    """Of a complex type: that of its real and imaginary parts."""
    conjugate_of: "DType | None" = None
    """For a view that is lazily conjugated: the type of what lies in memory."""

    @property
    def plain(self) -> "DType":
        return self.conjugate_of or self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes  # It can take half a second to load, and other libraries' arrays never need it.

        return np.dtype(getattr(ml_dtypes, self.name, self.plain.name))

    @property
    def largest(self) -> float:
        """The largest finite value."""
        import ml_dtypes

        info: Any = np.iinfo if self.numpy.kind == "i" else ml_dtypes.finfo
        return float(info(self.numpy).max)

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next float, or 0 for an integer type."""
        import ml_dtypes

        info: Any = ml_dtypes.finfo
        return 0.0 if self.numpy.kind == "i" else float(info(self.numpy).eps)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name, "a type")


F64 = DType("float64", "f64", "double", 8)
F32 = DType("float32", "f32", "float", 4)
F16 = DType("float16", "f16", "f16", 2)
BF16 = DType("bfloat16", "bf16", "bf16", 2)
E4M3 = DType("float8_e4m3fn", "e4m3", "e4m3", 1)
E5M2 = DType("float8_e5m2", "e5m2", "e5m2", 1)
E4M3_FNUZ = DType("float8_e4m3fnuz", "e4m3fnuz", "e4m3fnuz", 1)
E5M2_FNUZ = DType("float8_e5m2fnuz", "e5m2fnuz", "e5m2fnuz", 1)
I8 = DType("int8", "i8", "i8", 1)
I32 = DType("int32", "i32", "int", 4)
I64 = DType("int64", "i64", "i64", 8)
BOOL = DType("bool", "bool", "i8", 1)
C128 = DType("complex128", "c128", "Vector<double, 2>", 16, F64)
C64 = DType("complex64", "c64", "Vector<float, 2>", 8, F32)

HALVES = (F16, BF16)
FP8 = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)
FLOATS = (F64, F32, *HALVES, *FP8)
OPERAND_TYPES = (*FLOATS, I8)
OUTPUT_TYPES = (*OPERAND_TYPES, I32)
INDEX_TYPES = (I32, I64)
ALL_TYPES = (*OUTPUT_TYPES, I64, BOOL)
"""That kernels know. A complex array reaches them as its parts."""
COMPLEX = (C128, C64)
CONJUGATED = {
    each: DType(f"conjugated {each.name}", f"{each.short}*", each.cuda, each.size, each.part, each) for each in COMPLEX
}
COMPLEX_INPUTS = (*COMPLEX, *CONJUGATED.values())
ARRAY_TYPES = (*ALL_TYPES, *COMPLEX_INPUTS)
FACTOR_TYPES = (*OPERAND_TYPES, *COMPLEX_INPUTS)
"""Of the A and B that a caller may give."""
_PROMOTABLE = frozenset((F64, F32, *HALVES, *COMPLEX_INPUTS))

_BY_NAME = {name: dtype for dtype in ARRAY_TYPES for name in (dtype.name, dtype.short)} | {
    "fp64": F64,
    "double": F64,
    "fp32": F32,
    "fp16": F16,
    "half": F16,
    "e4m3fn": E4M3,
}


def dtype_of(given: Any, role: str, allowed: tuple[DType, ...] = ARRAY_TYPES, also: tuple[str, ...] = ()) -> DType:
    """The type that a string, or any framework's dtype object, names. A refusal suggests the names of `also` too."""
    if type(given) is DType and given in allowed:
        return given
    name = str(np.dtype(given) if isinstance(given, type) else given).removeprefix("torch.")
    dtype = _BY_NAME.get(name.strip().lower())
    if dtype is None or dtype not in allowed:
        names = (*(each.name for each in allowed if not each.conjugate_of), *also)
        raise DTypeError(f"{role} cannot be {name}: use one of {', '.join(names)}")
    return dtype


def complex_type(dtype: DType) -> DType:
    """The narrowest one that holds it."""
    return C128 if (dtype.part or dtype) in (F64, I32) else C64


def promoted_type(a: DType, b: DType) -> DType:
    """As in NumPy, where both are floats of 16 bits or more. Otherwise A's."""
    if a is b or a not in _PROMOTABLE or b not in _PROMOTABLE:
        return a.plain
    part = F64 if F64 in (a.part or a, b.part or b) else F32
    return complex_type(part) if a.part or b.part else part


def result_type(a: DType, b: DType) -> DType:
    """The default type of A·B. Raises if the two cannot be multiplied."""
    if a in FP8 and b in FP8:
        return BF16
    if a is b or (a in HALVES and b in (*FP8, I8)) or {a, b} <= _PROMOTABLE:
        return I32 if a is I8 else promoted_type(a, b)
    raise DTypeError(
        f"a is {a} and b is {b}: convert one to the other's type "
        "(floats of 16 bits or more may differ, and two fp8 formats, and a 16-bit a may meet an fp8, int8 or 4-bit b)"
    )


def accumulator_type(operand: DType) -> DType:
    return operand.plain if operand.part else {F64: F64, I8: I32, I32: I32}.get(operand, F32)


def error_factor(operand: DType, k: int) -> float:
    """The c(K) of docs/types.md, for f32, f64 and the complex types."""
    return k * (2.0**-52 if compute_type(operand) is F64 else 2.0**-23) * (3 if operand.part else 1)


def compute_type(operand: DType) -> DType:
    """The real type in which an epilogue computes. f32 cannot hold every int32 sum."""
    return operand.part or (F32 if accumulator_type(operand) is F32 else F64)
