"""Ops as the functions that users call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmery.errors import ConfigError
from gemmery.expr.program import OPS
from gemmery.expr.recording import Traced
from gemmery.expr.trace import dynamo_is_tracing


def is_traced(value: Any) -> bool:
    if not dynamo_is_tracing():
        return type(value) is Traced
    from gemmery.expr.dynamo import is_stand_in

    return is_stand_in(value)


def function_of(key: str) -> Callable[..., Any]:
    name, arity = OPS[key].name, OPS[key].arity

    def apply(*values: Any) -> Any:
        if len(values) != arity:
            raise ConfigError(f"{name} takes {arity} value(s), not {len(values)}")
        for value in values:
            if type(value) is Traced:
                return value.recording.call(key, *values)
        if dynamo_is_tracing():
            from gemmery.expr.dynamo import apply_op

            return apply_op(key, values)
        result = OPS[key].numpy(*values)
        return result[()] if isinstance(result, np.ndarray) and not result.ndim else result

    apply.__name__ = apply.__qualname__ = name
    return apply
