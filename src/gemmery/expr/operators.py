"""Python's operators as ops. A comparison gives 1 or 0, and any value but 0 counts as true."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmery.expr.program import EACH_PART, OPS, Op, register


def _logical(name: str, arity: int, cuda: str, numpy: Callable[..., Any]) -> str:
    return register(Op(name, arity, cuda, numpy, lambda *_: (None,) * arity, integer=cuda, logical=True))


def _power_derivative(x: Any, y: Any) -> tuple[Any, Any]:
    # Adding the comparisons keeps 0**0 and 0**y from giving NaN.
    return y * x ** (y - 1 + (y == 0)), x**y * x.recording.call(LOG, x + (x == 0))


ADD = register(Op("+", 2, "x + y", np.add, lambda x, y: (1, 1), integer="u64(x) + y", on_complex=EACH_PART))
SUBTRACT = register(Op("-", 2, "x - y", np.subtract, lambda x, y: (1, -1), integer="u64(x) - y", on_complex=EACH_PART))
MULTIPLY = register(Op("*", 2, "x * y", np.multiply, lambda x, y: (y, x), on_complex="complex_multiply"))
DIVIDE = register(Op("/", 2, "x / y", np.divide, lambda x, y: (1 / y, -x / y / y), on_complex="complex_divide"))
REMAINDER = register(
    Op(
        "%",
        2,
        "fmod(x, y) + (fmod(x, y) != 0 && (x < 0) != (y < 0) ? y : 0)",
        np.remainder,
        lambda x, y: (1, -(x // y)),
        integer="y == 0 || y == -1 ? 0 : x % y + (x % y != 0 && (x < 0) != (y < 0) ? y : 0)",
    )
)
POWER = register(Op("**", 2, "y == 2 ? x * x : pow(x, y)", np.power, _power_derivative, on_complex="complex_power"))
NEGATE = register(Op("-", 1, "-x", np.negative, lambda x: -1, integer="-u64(x)", on_complex=EACH_PART))
ABSOLUTE = register(Op("abs", 1, "fabs(x)", np.abs, lambda x: (x > 0) - (x < 0), integer="x < 0 ? -u64(x) : x"))
LOG = register(Op("log", 1, "log(x)", np.log, lambda x: 1 / x, on_complex="complex_log"))
CONJUGATE = register(Op("conj", 1, "x", np.conj, lambda x: 1, integer="x"))
REAL = register(Op("real", 1, "x", np.real, lambda x: 1, integer="x"))
IMAGINARY = register(Op("imag", 1, "0", np.imag, lambda x: None, integer="0"))
"""Kernels meet these three only on real values: complex_parts.py takes the others apart."""
COMPLEX = register(Op("complex", 2, "", lambda x, y: x + 1j * y, None))
"""A complex value from its parts."""
GATE = register(
    Op(
        "gate",
        2,
        "y == 0 ? 0 : x * y",
        lambda x, y: np.where(y == 0, 0, x * y),
        lambda x, y: (y, x),
        selects=True,
        on_complex="complex_gate",
    )
)
"""Multiplies a gradient by the partial derivative of an op that selects."""
JOIN = register(Op("join", 2, "", lambda x, y: x * 2**32 + y, lambda x, y: (None, None), integer="x * (1ll << 32) + y"))
"""An int64 from its two halves."""
EXCESS = register(
    Op(
        "excess",
        1,
        "fabs(x) > T(0x1p63) ? T(0x1p63) : fabs(x) < T(0x1p-63) ? T(0x1p-63) : 1",
        lambda x: np.where(np.abs(x) > 2.0**63, 2.0**63, np.where(np.abs(x) < 2.0**-63, 2.0**-63, 1)),
        None,
    )
)
MODERATED = register(
    Op(
        "moderated",
        1,
        "x * (fabs(x) > T(0x1p63) ? T(0x1p-63) : fabs(x) < T(0x1p-63) ? T(0x1p63) : 1)",
        lambda x: x / OPS[EXCESS].numpy(x),
        None,
    )
)
"""An extreme scale is the exact product of these two. For any other, the excess is 1."""

# Taking the remainder off first agrees with %, where x / y would round up to a whole number.
FLOOR_DIVIDE = register(
    Op(
        "//",
        2,
        "y == 0 ? x / y : rint((x - fmod(x, y)) / y) - (fmod(x, y) != 0 && (x < 0) != (y < 0))",
        np.floor_divide,
        lambda x, y: (None, None),
        integer="y == 0 ? 0 : y == -1 ? -u64(x) : x / y - (x % y != 0 && (x < 0) != (y < 0))",
    )
)
LESS = _logical("<", 2, "x < y", np.less)
LESS_EQUAL = _logical("<=", 2, "x <= y", np.less_equal)
EQUAL = _logical("==", 2, "x == y", np.equal)
UNEQUAL = _logical("!=", 2, "x != y", np.not_equal)
AND = _logical("&", 2, "x != 0 && y != 0", np.logical_and)
OR = _logical("|", 2, "x != 0 || y != 0", np.logical_or)
XOR = _logical("^", 2, "(x != 0) != (y != 0)", np.logical_xor)
NOT = _logical("~", 1, "x == 0", np.logical_not)
