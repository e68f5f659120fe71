"""Cross-entropy's gradient from the logits' exponentials, with no pass over them: see softmax_gradient.cuh.

Each token has a reference, which is its target's logit. A product stores `kept(e, z)` of each logit z in bf16, where
e is `exponential(z, reference)`, and sums e along the row. A token with no target has the label -1 and the reference
infinity, so that its row is zeros.

The routine changes those rows in place, and gives each token's loss and a factor. The row times the factor is the
gradient of the weighted loss. It also gives x times the factor. Vectors are packed, and rows start on 16 bytes.
"""

from functools import cache
from typing import Any

import numpy as np

from gemmery import ops
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.routines.strided import STRIDED, common_vector, strided_values
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Source, structs
from gemmery.problem.dtypes import BF16
from gemmery.problem.routines import Routine

THREADS = 256
LIMIT_BITS = 44
"""Exponentials are kept below 2 to this power. A weight divided by their sum then stays far from underflow."""
_LIMIT, _LOWEST = 2.0**LIMIT_BITS, -1e38
_ARRAYS = ("x", "labels", "references", "sums", "weights", "exponentials", "scaled", "losses", "factors")
_MATRICES = ("x", "exponentials", "scaled")
_PARAMS = Struct(
    "Params", **{name: STRIDED if name in _MATRICES else "u64" for name in _ARRAYS}, classes="u32", width="u32"
)


def _rounded(values: Any) -> Any:
    return values.astype(BF16.numpy).astype(values.dtype)


def _tagged(z: Any) -> Any:
    return (z.astype(np.float16).view(np.uint16).astype(np.uint32) << 15 | np.uint32(1 << 31)).view(np.float32)


exponential = ops.define(
    "exponential", cuda="exp_in_bf16(x, y)", numpy=lambda z, t: _rounded(np.exp(z - np.maximum(t, _LOWEST)))
)
"""exp(z - reference) in bf16. It is summed as it was rounded, so that the target's own can be taken off exactly."""
_kept = ops.define("kept", cuda="x >= z ? tagged(y) : x", numpy=lambda e, z, limit: np.where(e >= limit, _tagged(z), e))


def kept(e: Any, z: Any) -> Any:
    """The exponential, or from the limit on its logit, tagged as in numbers.cuh."""
    return _kept(e, z, _LIMIT)


@cache
def _source(vector: int) -> Source:
    provided = structs(Block={"THREADS": THREADS, "RESIDENT": 4}, Softmax={"LIMIT_BITS": LIMIT_BITS, "VECTOR": vector})
    return Source.assemble("gemmery_softmax_gradient", "routines/softmax_gradient.cuh", _PARAMS, provided)


def emit(launches: LaunchList, routine: Routine) -> None:
    views = dict(zip(_ARRAYS, (*routine.inputs, *routine.outs), strict=True))
    (tokens, classes), x = views["exponentials"].shape, views["x"]
    if tokens:
        values = {name: strided_values(v) if name in _MATRICES else Address(v.buffer) for name, v in views.items()}
        params = _PARAMS.pack({**values, "classes": classes, "width": x.shape[1]})
        launches.append(
            Launch(_source(common_vector(x, views["scaled"])), params, tokens, THREADS, THREADS // WARP * 4)
        )


def _rebase(row: Any, reference: Any) -> tuple[Any, Any]:
    bits = row.view(np.uint16)
    holds_logit, logits = bits >= 1 << 15, (bits << 1).view(np.float16).astype(np.float32)
    top = np.fmax.reduce(logits[holds_logit], initial=reference)
    row[...] = np.where(holds_logit, np.exp(logits - top), row.astype(np.float32) * np.exp(reference - top))
    return row.astype(np.float32).sum(), top - reference


def on_host(*arrays: Any) -> None:
    x, labels, references, sums, weights, exponentials, scaled, losses, factors = arrays
    ordinary, counts = sums < _LIMIT, labels >= 0
    sums, rises = sums.copy(), np.zeros_like(sums)
    exponentials[~ordinary & ~counts] = 0
    for token in np.flatnonzero(~ordinary & counts):
        sums[token], rises[token] = _rebase(exponentials[token], references[token])
    of_targets = exponentials[np.arange(len(labels)), labels].astype(np.float32)
    others = sums - of_targets
    exponentials[counts, labels[counts]] = -others[counts]
    losses[...] = np.where(counts, np.where(ordinary, np.log1p(others / of_targets), np.log(sums) + rises), 0)
    factors[...] = weights * np.where(counts, np.where(others > 0, others / _rounded(others), 1) / sums, 1)
    scaled[...] = np.where(factors[:, None] == 0, 0, x.astype(np.float32) * factors[:, None])
