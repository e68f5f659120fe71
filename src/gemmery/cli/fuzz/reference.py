"""What each product must give, from NumPy alone. It shares no code with the back ends.

Everything is computed in f64. The inputs are so small that a kernel's own arithmetic is exact too, so every result but
an `Ending` must match exactly. A family adds an operand through `dense`, and the end of an epilogue as an `Ending`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, singledispatch
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gemmery.cli.fuzz.case import Case
from gemmery.cli.fuzz.expected import Expected, Values, rounded, wide
from gemmery.problem.operands import Mapped, Scaled

SCALE_BLOCK = 128
F32_TOLERANCE, F64_TOLERANCE = 1e-5, 1e-13
"""The relative error of what cannot be exact, by the type in which the epilogue computes."""


class Frame(NamedTuple):
    """What a call does to every value that its epilogue returns."""

    shape: tuple[int, ...]
    tolerance: float = 0
    row_cuts: list[int] | None = None
    """In ragged rows: 0, and then the end of each group."""
    symmetric: bool = False

    def whole(self, value: Any) -> Values:
        values = wide(np.broadcast_to(value, self.shape))
        if self.row_cuts:
            values[self.row_cuts[-1] :] = 0
        if self.symmetric:
            return np.where(np.tri(self.shape[-1], dtype=bool), values, values.swapaxes(-1, -2))
        return values


class Ending(ABC):
    """The last step of an epilogue, which is inexact or not element-wise."""

    @abstractmethod
    def expected(self, frame: Frame) -> list[Expected]:
        """One for each array that it gives."""


@dataclass
class _Activation(Ending):
    function: Callable[[Values], Values]
    x: Values

    def expected(self, frame: Frame) -> list[Expected]:
        values = frame.whole(self.function(self.x))
        return [Expected(values, frame.tolerance * (1 + np.abs(values)))]


def _erf(x: Values) -> Values:
    distinct, places = np.unique(np.clip(x, -7, 7), return_inverse=True)
    return np.array([math.erf(value) for value in distinct])[places].reshape(x.shape)


ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}
OPS = SimpleNamespace(
    relu=lambda x: np.maximum(x, 0),
    clamp=np.clip,
    **{name: getattr(np, name) for name in ("abs", "minimum", "maximum", "where", "conj", "real", "imag")},
    **{name: partial(_Activation, function) for name, function in ACTIVATIONS.items()},
)


def spread(scale: Any, shape: tuple[int, ...]) -> Values:
    """Scales of any grain, so that they broadcast against values of this shape."""
    scale = wide(scale)
    for axis in (-2, -1) if scale.ndim > 1 else ():
        if scale.shape[axis] not in (1, shape[axis]):
            scale = scale.take(np.arange(shape[axis]) // SCALE_BLOCK, axis)
    return np.asarray(scale)


@singledispatch
def dense(operand: Any) -> Values:
    """The values that an operand stands for."""
    return wide(operand)


@dense.register
def _mapped(operand: Mapped) -> Values:
    return wide(rounded(operand.function(wide(operand.values)), operand.values.dtype))


@dense.register
def _scaled(operand: Scaled) -> Values:
    return np.asarray(wide(operand.values) * spread(operand.scale, operand.shape))


def outputs_of(results: Any, frame: Frame) -> list[Expected]:
    if isinstance(results, tuple):
        return [output for result in results for output in outputs_of(result, frame)]
    return results.expected(frame) if isinstance(results, Ending) else [Expected(frame.whole(results))]


def expected(case: Case) -> list[Expected]:
    """For a case that is realised for the reference: one for each array that the call returns, in order."""
    product, (a, b, *more), keywords = case
    if product.__name__ != "grouped_matmul":
        return _outputs(a, b, _cuts(a, more, keywords), keywords)
    members = []
    for index, pair in enumerate(zip(a, b, strict=True)):
        own = {"args": [arg[index] if isinstance(arg, list) else arg for arg in keywords.get("args", ())]}
        own |= {"c": keywords["c"][index]} if "c" in keywords else {}
        members += _outputs(*pair, None, keywords | own)
    return members


def _cuts(a: Any, more: list[Any], keywords: dict[str, Any]) -> list[int] | None:
    """0, and then the end of each group or partition."""
    if not more:
        return None
    if not isinstance(more[0], int):
        return [0, *more[0].tolist()]
    k, count, multiple = a.shape[-1], more[0], keywords.get("multiple", 1)
    return [index * (k // count - k // count % multiple) for index in range(count)] + [k]


def _sums(a: Values, b: Values, cuts: list[int] | None) -> Values:
    if cuts is None:
        return np.asarray(a @ b)
    spans = list(map(slice, cuts, cuts[1:]))
    sums = np.zeros((len(a), b.shape[-1]) if b.ndim == 3 else (len(spans), len(a), b.shape[-1]), np.result_type(a, b))
    for group, span in enumerate(spans):
        if b.ndim == 3:
            sums[span] = a[span] @ b[group]
        else:
            sums[group] = a[:, span] @ b[span]
    return sums


def _tolerance(a: Any, b: Any) -> float:
    of_a, of_b = (getattr(each, "values", each).dtype for each in (a, b))
    is_double = of_a == np.int8 or any(each in (np.float64, np.complex128) for each in (of_a, of_b))
    return F64_TOLERANCE if is_double else F32_TOLERANCE


def _outputs(a: Any, b: Any, cuts: list[int] | None, keywords: dict[str, Any]) -> list[Expected]:
    bs = b if isinstance(b, tuple) else (b,)
    row_cuts = cuts if len(bs[0].shape) == 3 else None

    def by_element(arg: Any) -> Values:
        """In ragged rows, an argument may have a row for each group."""
        values = wide(arg)
        if row_cuts is None or values.ndim < 3:
            return values
        rows = np.repeat(values[:, 0], np.diff(row_cuts), axis=0)
        return np.pad(rows, [(0, a.shape[0] - len(rows)), (0, 0)])

    alpha, beta, left = keywords.get("alpha", 1), keywords.get("beta", "c" in keywords), dense(a)
    sums = [_sums(left, dense(each), cuts) for each in bs]
    sums = [alpha * each if alpha else np.zeros_like(each) for each in sums]
    if beta:
        sums[0] = sums[0] + beta * by_element(keywords["c"])
    inputs = *sums, *map(by_element, keywords.get("args", ()))
    frame = Frame(sums[0].shape, _tolerance(a, bs[0]), row_cuts, keywords.get("symmetric", False))
    return outputs_of(keywords["epilogue"](*inputs) if "epilogue" in keywords else inputs, frame)
