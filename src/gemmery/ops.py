"""Element-wise functions for epilogues and `Mapped`, each with its CUDA and its NumPy form.

They also work on plain numbers and NumPy arrays. NaN in gives NaN out.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmery.epilogue.program import Op
from gemmery.epilogue.trace import Traced
from gemmery.errors import ConfigError


def define(name: str, *, cuda: str, numpy: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a new op of one to four values.

    `cuda` is a C++ expression in x, y, z and w, which have the type T (float or double). It is
    compiled as it stands. `numpy` computes the same on arrays, and its parameters give the arity.
    """
    if not isinstance(cuda, str) or not callable(numpy):
        raise ConfigError(f"op {name!r} needs cuda=, a C++ expression, and numpy=, a function")
    arity = numpy.nin if isinstance(numpy, np.ufunc) else len(inspect.signature(numpy).parameters)
    if not 1 <= arity <= 4:
        raise ConfigError(f"op {name!r} must take one to four values, not {arity}")
    op = Op(name, arity, cuda, numpy)

    def apply(*values: Any) -> Any:
        if len(values) != arity:
            raise ConfigError(f"{name} takes {arity} value(s), not {len(values)}")
        for value in values:
            if isinstance(value, Traced):
                return value.trace.call(op, *values)
        return numpy(*values)

    apply.__name__ = apply.__qualname__ = name
    return apply


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.result_type(x, np.float32)])(x)


def _sigmoid(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


abs = define("abs", cuda="fabs(x)", numpy=np.abs)
exp = define("exp", cuda="exp(x)", numpy=np.exp)
log = define("log", cuda="log(x)", numpy=np.log)
sqrt = define("sqrt", cuda="sqrt(x)", numpy=np.sqrt)
tanh = define("tanh", cuda="tanh(x)", numpy=np.tanh)
erf = define("erf", cuda="erf(x)", numpy=_erf)

minimum = define("minimum", cuda="x < y || x != x ? x : y", numpy=np.minimum)
maximum = define("maximum", cuda="x > y || x != x ? x : y", numpy=np.maximum)
where = define("where", cuda="x != 0 ? y : z", numpy=lambda condition, x, y: np.where(condition != 0, x, y))

relu = define("relu", cuda="x < 0 ? 0 : x", numpy=lambda x: np.maximum(x, 0))
sigmoid = define("sigmoid", cuda="quick_reciprocal(1 + quick_exp(-x))", numpy=_sigmoid)
silu = define("silu", cuda="x * quick_reciprocal(1 + quick_exp(-x))", numpy=lambda x: x * _sigmoid(x))
gelu = define(
    "gelu",
    cuda="T(0.5) * x * (1 + erf(x * T(0.7071067811865476)))",
    numpy=lambda x: 0.5 * x * (1 + _erf(x * 0.7071067811865476)),
)
# (1 + tanh(u)) / 2 is sigmoid(2u), and the constants are 2·sqrt(2/pi) and 0.044715 times that.
gelu_tanh = define(
    "gelu_tanh",
    cuda="x * quick_reciprocal(1 + quick_exp(x * fma(x * x, T(-0.07135481627260025), T(-1.5957691216057308))))",
    numpy=lambda x: x * _sigmoid(x * (x * x * 0.07135481627260025 + 1.5957691216057308)),
)


def clamp(x: Any, low: Any, high: Any) -> Any:
    """Limits x to [low, high]. A bound of None does not apply."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
