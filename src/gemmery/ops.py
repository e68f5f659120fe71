"""Element-wise functions for epilogues and `Mapped`, each with its CUDA form, its NumPy form and its derivative.

They also work on plain numbers and NumPy arrays. NaN in gives NaN out.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmery.errors import ConfigError
from gemmery.expr import operators
from gemmery.expr.erf import erf as _erf
from gemmery.expr.functions import function_of as _function
from gemmery.expr.program import OPS, SELECTS_PARTS, Op, register


def define(
    name: str,
    *,
    cuda: str,
    numpy: Callable[..., Any],
    derivative: Callable[..., Any] | None = None,
    selects: bool = False,
) -> Callable[..., Any]:
    """Makes a new op of one to four values.

    `cuda` is a C++ expression in x, y, z and w, which have the type T (float or double). It is
    compiled as it stands. `numpy` computes the same on arrays, and its parameters give the arity.
    `derivative` takes the same values and gives the partial derivative, or a tuple of one for each
    value, written with Python's operators and other ops. Without it, asking for a gradient raises.
    With `selects`, a partial derivative of 0 blocks even a gradient that is infinite or NaN.
    """
    if not isinstance(cuda, str) or not callable(numpy):
        raise ConfigError(f"op {name!r} needs cuda=, a C++ expression, and numpy=, a function")
    arity = numpy.nin if isinstance(numpy, np.ufunc) else len(inspect.signature(numpy).parameters)
    if not 1 <= arity <= 4:
        raise ConfigError(f"op {name!r} must take one to four values, not {arity}")
    return _function(register(Op(str(name), arity, cuda, numpy, derivative, selects)))


def _sigmoid(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _selecting(
    name: str, arity: int, cuda: str, numpy: Callable[..., Any], derivative: Callable[..., Any], **more: Any
) -> str:
    return register(Op(name, arity, cuda, numpy, derivative, selects=True, integer=cuda, **more))


def _analytic(name: str, numpy: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., Any]:
    return _function(register(Op(name, 1, f"{name}(x)", numpy, derivative, on_complex=f"complex_{name}")))


def _shares(first_wins: Any, tie: Any) -> tuple[Any, Any]:
    """A tie gives half the gradient to each side, as in PyTorch."""
    return first_wins + tie * 0.5, 1 - first_wins - tie * 0.5


def _gelu_tanh_derivative(x: Any) -> Any:
    gate = sigmoid(x * (x * x * _CUBIC + _LINEAR))
    return gate + x * gate * (1 - gate) * (x * x * (3 * _CUBIC) + _LINEAR)


_Function = Callable[..., Any]
_HALF_ROOT, _LN2 = math.sqrt(0.5), math.log(2)
# (1 + tanh(u)) / 2 is sigmoid(2u), and these are the coefficients of 2u.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR

abs, log = _function(operators.ABSOLUTE), _function(operators.LOG)
conj, real, imag = map(_function, (operators.CONJUGATE, operators.REAL, operators.IMAGINARY))
exp: _Function = _analytic("exp", np.exp, lambda x: exp(x))
sqrt: _Function = _analytic("sqrt", np.sqrt, lambda x: 0.5 / sqrt(x))
tanh: _Function = _analytic("tanh", np.tanh, lambda x: 1 - tanh(x) * tanh(x))
erf = define("erf", cuda="erf(x)", numpy=_erf, derivative=lambda x: 2 / math.sqrt(math.pi) * exp(-x * x))

_LESSER, _GREATER = "x < y || x != x ? x : y", "x > y || x != x ? x : y"
MINIMUM = _selecting("minimum", 2, _LESSER, np.minimum, lambda x, y: _shares(x < y, x == y))
MAXIMUM = _selecting("maximum", 2, _GREATER, np.maximum, lambda x, y: _shares(x > y, x == y))
# clamp's two halves give x all of the gradient at a bound. Tuning files know them by the names above.
AT_MOST = _selecting("minimum", 2, _LESSER, np.minimum, lambda x, y: (x <= y, x > y))
AT_LEAST = _selecting("maximum", 2, _GREATER, np.maximum, lambda x, y: (x >= y, x < y))
minimum, maximum, _at_most, _at_least = map(_function, (MINIMUM, MAXIMUM, AT_MOST, AT_LEAST))
where = _function(
    _selecting(
        "where",
        3,
        "x != 0 ? y : z",
        lambda x, y, z: np.where(x != 0, y, z),
        lambda x, y, z: (None, x != 0, x == 0),
        on_complex=SELECTS_PARTS,
    )
)

relu = _function(_selecting("relu", 1, "x < 0 ? 0 : x", lambda x: np.maximum(x, 0), lambda x: x > 0))
sigmoid: _Function = define(
    "sigmoid",
    cuda="quick_reciprocal(1 + quick_exp(-x))",
    numpy=_sigmoid,
    derivative=lambda x: sigmoid(x) * (1 - sigmoid(x)),
)
silu = define(
    "silu",
    cuda="x * quick_reciprocal(1 + quick_exp(-x))",
    numpy=lambda x: x * _sigmoid(x),
    derivative=lambda x: sigmoid(x) * (1 + x * (1 - sigmoid(x))),
)
gelu = define(
    "gelu",
    cuda=f"T(0.5) * x * (1 + erf(x * T({_HALF_ROOT})))",
    numpy=lambda x: 0.5 * x * (1 + _erf(x * _HALF_ROOT)),
    derivative=lambda x: 0.5 * (1 + erf(x * _HALF_ROOT)) + x * exp(-0.5 * x * x) * (_HALF_ROOT / math.sqrt(math.pi)),
)
gelu_tanh = define(
    "gelu_tanh",
    cuda=f"x * quick_reciprocal(1 + quick_exp2(x * fma(x * x, T({-_CUBIC / _LN2}), T({-_LINEAR / _LN2}))))",
    numpy=lambda x: x * _sigmoid(x * (x * x * _CUBIC + _LINEAR)),
    derivative=_gelu_tanh_derivative,
)

BUILT_IN = frozenset(OPS)
"""The keys of the ops whose derivatives never change. A user's may follow a closure."""
BOUNDED = frozenset(key for key, op in OPS.items() if op.name not in ("*", "/", "%", "**", "exp", "log", "sqrt"))
"""Those whose derivatives are of the order of 1, wherever their results still change."""


def clamp(x: Any, low: Any, high: Any) -> Any:
    """Limits x to [low, high]. A bound of None does not apply."""
    x = x if low is None else _at_least(x, low)
    return x if high is None else _at_most(x, high)
