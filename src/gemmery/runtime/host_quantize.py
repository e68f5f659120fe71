"""gm.quantize in NumPy, with the bits that its kernels give."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.expr.reductions import saturating_quotient
from gemmery.problem.dtypes import I8
from gemmery.problem.quantization import Quantization
from gemmery.problem.rounding import round_to, scale_for


def quantize(job: Quantization, addresses: list[int], numbers: list[float]) -> None:
    number = numbers[job.number[0]]
    x = job.source.as_numpy(addresses[job.source.buffer]).astype(job.compute.numpy)
    scale: Any = job.given_scale.as_numpy(addresses[job.given_scale.buffer]) if job.given_scale else np.float32(number)
    if job.new_scale:
        if not job.given:
            largest = _block_maxima(job, np.where(np.isfinite(x), np.abs(x), 0))
            scale = scale_for(largest, job.values.dtype)
        if job.values.dtype is I8:
            scale = np.where(_block_maxima(job, np.isnan(x) if job.given else ~np.isfinite(x)), np.nan, scale)
        written = job.new_scale.as_numpy(addresses[job.new_scale.buffer])
        written[...] = scale
        scale = written
    if scale.ndim:
        scale = scale[..., np.arange(x.shape[-2]) // job.block[0], :][..., np.arange(x.shape[-1]) // job.block[1]]
    job.values.as_numpy(addresses[job.values.buffer])[...] = round_to(saturating_quotient(x, scale), job.values.dtype)


def _block_maxima(job: Quantization, values: NDArray[Any]) -> Any:
    if job.whole or not values.size:
        return values.max(initial=0)
    for axis, side in zip((-2, -1), job.block, strict=True):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], side), axis=axis)
    return values
