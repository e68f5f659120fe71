"""Traces element-wise functions under torch.compile, with tensors as the stand-ins.

Dynamo interprets the user's function itself, and gets operators on plain objects wrong: it folds their comparison
with a symbolic number to a constant, and has no `~`. It sends every operator on a tensor to `__torch_function__`.
The stand-ins are empty, and nothing reads them, so they leave no work in the compiled graph.

From PyTorch 2.12 on, Python's abs() escapes a tensor subclass, and gives a plain tensor. The function is then traced
again under a mode, which sees what is done to that tensor, and reads its step from its shape. The mode is not used
otherwise, because entering one is a side effect, which Dynamo handles badly inside an autograd.Function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from gemmery.errors import ConfigError
from gemmery.expr import operators
from gemmery.expr.program import OPS
from gemmery.expr.recording import Recording, TracedScaled


def _by_method(table: dict[str, str]) -> dict[str, str]:
    return {
        each: op for op, names in table.items() for name in names.split() for each in (name, f"{name}_", f"__{name}__")
    }


def _is_operator(function: Any) -> bool:
    return _name_of(function) in _FORWARD or _name_of(function) in _REFLECTED


def _name_of(function: Any) -> str:
    return f"{function.__name__}"  # Formatting makes it a constant to Dynamo.


_UNCHANGED = "unary +"
_FORWARD = _by_method(
    {
        operators.ADD: "add radd iadd",
        operators.SUBTRACT: "sub isub",
        operators.MULTIPLY: "mul rmul imul",
        operators.DIVIDE: "div idiv truediv itruediv",
        operators.FLOOR_DIVIDE: "floordiv ifloordiv floor_divide",
        operators.REMAINDER: "mod imod remainder",
        operators.POWER: "pow ipow",
        operators.LESS: "lt",
        operators.LESS_EQUAL: "le",
        operators.EQUAL: "eq",
        operators.UNEQUAL: "ne",
        operators.AND: "and rand iand bitwise_and",
        operators.OR: "or ror ior bitwise_or",
        operators.XOR: "xor rxor ixor bitwise_xor",
        operators.NEGATE: "neg",
        operators.ABSOLUTE: "abs",
        operators.NOT: "invert bitwise_not",
        _UNCHANGED: "pos positive",
    }
)
_REFLECTED = _by_method(
    {
        operators.SUBTRACT: "rsub",
        operators.DIVIDE: "rdiv rtruediv",
        operators.FLOOR_DIVIDE: "rfloordiv",
        operators.REMAINDER: "rmod",
        operators.POWER: "rpow",
        operators.LESS: "gt",
        operators.LESS_EQUAL: "ge",
    }
)


class StandIn(Tensor):  # type: ignore[misc]
    recording: TensorRecording
    step: int

    def conj(self) -> Any:
        return self.recording.call(operators.CONJUGATE, self)

    conjugate = conj

    @property
    def real(self) -> Any:
        return self.recording.call(operators.REAL, self)

    @property
    def imag(self) -> Any:
        return self.recording.call(operators.IMAGINARY, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not _is_operator(function):
            raise ConfigError("PyTorch's functions do not work on a traced value: use Python's operators and gm.ops")
        return [arg for arg in args if isinstance(arg, StandIn)][0].recording.operator(_name_of(function), args)  # noqa: RUF015


class _Mode(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recording: TensorRecording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if _is_operator(function) and is_stand_in(args[0]):
            return self.recording.operator(_name_of(function), args)
        return function(*args, **(kwargs or {}))


def _has_escaped(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and not isinstance(value, StandIn) and value.shape[:2] == (0, 0) and value.ndim == 3
    )


def is_stand_in(value: Any) -> bool:
    return isinstance(value, StandIn) or _has_escaped(value)


class TensorRecording(Recording):
    under_mode = saw_escape = False

    def stand_in(self, step: int) -> Any:
        value = torch.empty(0, 0, step * self.under_mode, dtype=torch.complex64, device="cpu").as_subclass(StandIn)
        value.recording, value.step = self, step
        return value

    def step_of(self, value: Any) -> int:
        if isinstance(value, StandIn):
            return self.own_step(value)
        if not _has_escaped(value):
            return super().step_of(value)
        if self.under_mode and value.dtype != torch.float32:  # Of all operators, only abs() makes a complex value real.
            raise ConfigError("torch.compile lost track of a traced value: write this function with gm.ops")
        self.saw_escape = True
        return self.apply(operators.ABSOLUTE, [value.shape[2]])

    def operator(self, method: str, operands: Sequence[Any]) -> Any:
        if method in _REFLECTED:
            return self.call(_REFLECTED[method], operands[1], operands[0])
        if _FORWARD[method] == _UNCHANGED:
            return self.stand_in(self.step_of(operands[0]))
        return self.call(_FORWARD[method], *operands)

    def run(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        result = function(*values)
        results = result if type(result) is tuple else [result]
        outputs = [each.outputs[0] if type(each) is TracedScaled else each for each in results]
        if not (self.saw_escape or any([_has_escaped(each) for each in outputs])):
            return result
        self.under_mode = True
        values = [self.stand_in(value.step) for value in values]
        with _Mode(self):
            return function(*values)


def apply_op(key: str, values: Sequence[Any]) -> Any:
    """An op of gm.ops, on stand-ins, numbers or arrays."""
    for value in values:
        if is_stand_in(value):
            value = +value  # Under the mode, this brings an escaped value back.
            return value.recording.call(key, *values) if isinstance(value, StandIn) else value
    if all([isinstance(value, (int, float)) for value in values]):
        return float(_folded(key, *[guard_scalar(value) for value in values]))
    return OPS[key].numpy(*values)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _folded(key: str, *numbers: float) -> str:
    """As text: Dynamo would make a float symbolic, and then fail to guard it."""
    return repr(float(OPS[key].numpy(*numbers)))
