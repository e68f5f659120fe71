"""Reductions that end an epilogue. The matrix itself reaches memory only if it is returned too.

`axis` is -1, -2 or (-2, -1), and the result's shape is NumPy's. So are NaN and ties. In ragged rows, axis -2 gives one
row to each group.
"""

import operator
from typing import Any

from gemmery.errors import ConfigError
from gemmery.expr.functions import function_of, is_traced
from gemmery.expr.recording import TracedScaled
from gemmery.expr.reductions import AXES, KEYS

__all__ = ["argmax", "argmin", "logsumexp", "max", "min", "sum"]

Axis = int | tuple[int, ...]
_FUNCTIONS = {reduction: function_of(key) for reduction, key in KEYS.items()}


def sum(x: Any, axis: Axis = -1) -> Any:
    """With a fixed order of additions."""
    return _reduced("sum", x, axis)


def max(x: Any, axis: Axis = -1) -> Any:
    return _reduced("max", x, axis)


def min(x: Any, axis: Axis = -1) -> Any:
    return _reduced("min", x, axis)


def logsumexp(x: Any, axis: Axis = -1) -> Any:
    """log(sum(exp(x))), which does not overflow."""
    return _reduced("logsumexp", x, axis)


def argmax(x: Any, axis: int = -1) -> Any:
    """The place of the first NaN, or else of the first maximum."""
    return _reduced("argmax", x, axis)


def argmin(x: Any, axis: int = -1) -> Any:
    """The place of the first NaN, or else of the first minimum."""
    return _reduced("argmin", x, axis)


def _reduced(kind: str, x: Any, axis: Any) -> Any:
    given = axis if isinstance(axis, (tuple, list)) else [axis]
    axes = tuple(sorted([operator.index(each) for each in given])) if all(map(_is_whole, given)) else None
    takes_one = kind.startswith("arg")
    if axes is None or axes not in (AXES[:2] if takes_one else AXES):
        both = "" if takes_one else ", or axis=(-2, -1) for one value for each matrix"
        raise ConfigError(
            f"gm.reduce.{kind} cannot take axis={axis!r}: write axis=-1 for one value for each row, "
            f"axis=-2 for one for each column{both}"
        )
    if type(x) is TracedScaled:
        x.refuse()
    if not is_traced(x):
        raise ConfigError(
            f"gm.reduce.{kind} takes a value of an epilogue, as in epilogue=lambda s: gm.reduce.{kind}(s, axis=-1): "
            "reduce an array with its own library"
        )
    return _FUNCTIONS[kind, axes](x)


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) or hasattr(value, "__index__")
