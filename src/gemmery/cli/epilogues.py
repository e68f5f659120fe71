"""The epilogues that commands know by name. Each has a form in plain NumPy, to check its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gemmery as gm


class NamedEpilogue(NamedTuple):
    function: Callable[..., Any] | None
    on_host: Callable[..., Any]
    """Of the f64 products, and then any bias or C. It leaves out a quantisation."""
    is_exact: bool = True
    """On small integers."""
    bs: int = 1
    has_bias: bool = False
    has_c: bool = False


def _quantized(value: Any) -> Any:
    return gm.quantize(value, "float8_e4m3fn", block=(1, 128))


def _swiglu(gate: Any, up: Any) -> Any:
    return gm.ops.silu(gate) * up


def _host_swiglu(gate: Any, up: Any) -> Any:
    return gate * (1 + np.tanh(gate / 2)) / 2 * up


def _host_gelu(x: Any) -> Any:
    distinct, places = np.unique(x, return_inverse=True)
    return np.array([each * math.erfc(-each / math.sqrt(2)) / 2 for each in distinct])[places].reshape(x.shape)


EPILOGUES = {
    "none": NamedEpilogue(None, lambda s: s),
    "add": NamedEpilogue(None, np.add, has_c=True),
    "bias": NamedEpilogue(lambda s, bias: s + bias, np.add, has_bias=True),
    "bias-relu": NamedEpilogue(
        lambda s, bias: gm.ops.relu(s + bias), lambda s, bias: np.maximum(s + bias, 0), has_bias=True
    ),
    "bias-gelu": NamedEpilogue(
        lambda s, bias: gm.ops.gelu(s + bias), lambda s, bias: _host_gelu(s + bias), is_exact=False, has_bias=True
    ),
    "swiglu": NamedEpilogue(_swiglu, _host_swiglu, is_exact=False, bs=2),
    "sum": NamedEpilogue(lambda s: gm.reduce.sum(s, axis=-1), lambda s: s.sum(axis=-1)),
    "argmax": NamedEpilogue(lambda s: gm.reduce.argmax(s, axis=-1), lambda s: s.argmax(axis=-1)),
    "logsumexp": NamedEpilogue(
        lambda s: gm.reduce.logsumexp(s, axis=-1), lambda s: np.logaddexp.reduce(s, axis=-1), is_exact=False
    ),
    "quantize": NamedEpilogue(_quantized, lambda s: s, is_exact=False),
    "swiglu-quantize": NamedEpilogue(
        lambda gate, up: _quantized(_swiglu(gate, up)), _host_swiglu, is_exact=False, bs=2
    ),
}
