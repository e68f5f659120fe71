"""Records what a user's function does to its stand-ins. Each number that it uses becomes a run-time argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gemmery.errors import ConfigError
from gemmery.expr import operators
from gemmery.expr.program import INTEGER, NUMBER, Recorder

MAX_STEPS = 1000
"""Each parameter, number and operation is a step."""
MAX_NUMBERS = 512
"""In one call, alpha and beta among them. They travel as a kernel's parameters."""
NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool_)
COMPLEX_TYPES = (complex, np.complexfloating)
ANY_NUMBER_TYPES = (*NUMBER_TYPES, *COMPLEX_TYPES)
_WHOLE_TYPES = (int, np.integer, np.bool_)
_EXACT_IN_DOUBLE, _INT64_END = 2**53, 2**63


class Recording(Recorder):
    def __init__(self, numbers: list[float]) -> None:
        self._steps, self._numbers = {}, numbers

    def stand_in(self, step: int) -> Any:
        return Traced(self, step)

    def run(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        return function(*values)

    def own_step(self, value: Any) -> int:
        if value.recording is not self:
            raise ConfigError("the function uses a value kept from an earlier call: pass arrays through args=")
        step: int = value.step
        return step

    def step_of(self, value: Any) -> int:
        if type(value) is Traced:
            return self.own_step(value)
        if isinstance(value, _WHOLE_TYPES) and -_INT64_END <= (whole := int(value)) < _INT64_END:
            if -_EXACT_IN_DOUBLE <= whole <= _EXACT_IN_DOUBLE:
                return self.new_number(INTEGER, whole)
            # Numbers travel as doubles, so this one takes two.
            return self.apply(operators.JOIN, [self.new_number(INTEGER, part) for part in divmod(whole, 2**32)])
        if isinstance(value, NUMBER_TYPES):
            return self.new_number(NUMBER, value)
        if isinstance(value, COMPLEX_TYPES):
            return self.apply(operators.COMPLEX, [self.new_number(NUMBER, part) for part in (value.real, value.imag)])
        if type(value) is TracedScaled:
            value.refuse()
        if hasattr(value, "shape"):
            raise ConfigError("the function captures an array: give it a parameter, and pass the array in args=")
        raise ConfigError(f"an element-wise function works on its parameters and on numbers, not on {value!r}")

    def new_number(self, kind: str, value: Any) -> int:
        if len(self._numbers) >= MAX_NUMBERS:
            raise ConfigError(f"a call may use {MAX_NUMBERS} numbers at most: pass the others as arrays in args=")
        self._numbers.append(float(value))
        return self.leaf(kind, len(self._numbers) - 1)

    def call(self, op: str, *operands: object) -> Any:
        taken: tuple[int, ...] = ()
        for operand in operands:  # This runs on every call, so the usual case is spelt out.
            taken += (operand.step if type(operand) is Traced and operand.recording is self else self.step_of(operand),)
        step = self._steps.setdefault((op, taken), len(self._steps))
        if step >= MAX_STEPS:
            raise ConfigError(f"an element-wise function may have {MAX_STEPS} steps at most: apply the rest afterwards")
        return self.stand_in(step)


def _forward(op: str) -> Callable[..., Any]:
    return lambda self, *others: self.recording.call(op, self, *others)


def _reflected(op: str) -> Callable[..., Any]:
    return lambda self, other: self.recording.call(op, other, self)


class Traced:
    """Stands for one element of an accumulator or of an argument."""

    __slots__ = ("recording", "step")
    __array_ufunc__ = None  # NumPy's scalars and arrays then defer to the reflected operators.

    def __init__(self, recording: Recording, step: int) -> None:
        self.recording, self.step = recording, step

    __add__, __radd__ = _forward(operators.ADD), _reflected(operators.ADD)
    __sub__, __rsub__ = _forward(operators.SUBTRACT), _reflected(operators.SUBTRACT)
    __mul__, __rmul__ = _forward(operators.MULTIPLY), _reflected(operators.MULTIPLY)
    __truediv__, __rtruediv__ = _forward(operators.DIVIDE), _reflected(operators.DIVIDE)
    __floordiv__, __rfloordiv__ = _forward(operators.FLOOR_DIVIDE), _reflected(operators.FLOOR_DIVIDE)
    __mod__, __rmod__ = _forward(operators.REMAINDER), _reflected(operators.REMAINDER)
    __pow__, __rpow__ = _forward(operators.POWER), _reflected(operators.POWER)
    __lt__, __gt__ = _forward(operators.LESS), _reflected(operators.LESS)
    __le__, __ge__ = _forward(operators.LESS_EQUAL), _reflected(operators.LESS_EQUAL)
    __eq__, __ne__ = _forward(operators.EQUAL), _forward(operators.UNEQUAL)
    __and__ = __rand__ = _forward(operators.AND)
    __or__ = __ror__ = _forward(operators.OR)
    __xor__ = __rxor__ = _forward(operators.XOR)
    __neg__, __abs__, __invert__ = _forward(operators.NEGATE), _forward(operators.ABSOLUTE), _forward(operators.NOT)
    conj = conjugate = _forward(operators.CONJUGATE)
    real, imag = property(_forward(operators.REAL)), property(_forward(operators.IMAGINARY))

    def __pos__(self) -> Traced:
        return self

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "the function branches on a traced value (if, and, or, min, max): "
            "write gm.ops.where(condition, x, y), & and |, or gm.ops.minimum and maximum"
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a traced value is not an array")


class TracedScaled:
    """What gm.quantize makes of a traced value. It can only be returned."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        """The traced values, and any scales that are written."""
        self.outputs = outputs

    def refuse(self, *_: object) -> NoReturn:
        raise ConfigError(
            "a quantised value can only be returned from an epilogue, alone or in a flat tuple, since its scale is "
            "known only once its block is done: compute first and quantise last, or use the result in a second call"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse
    __floordiv__ = __mod__ = __pow__ = __neg__ = __abs__ = __lt__ = __gt__ = __le__ = __ge__ = __bool__ = refuse
    values = scale = T = mT = property(refuse)  # noqa: N815
