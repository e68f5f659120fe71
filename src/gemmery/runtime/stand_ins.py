"""Made-up contents for a job's inputs, and whether two kernels' results on them agree.

Indices, ends, orders, scales and 4-bit weights get values that a real call could have. In an `exact` filling the other
arrays hold -1, 0 and 1, so that sums are exact in any order, and otherwise normal random values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.expr.reductions import quantized_of
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, MXFP4
from gemmery.problem.dtypes import FLOATS, DType
from gemmery.problem.job import Job, Member
from gemmery.problem.problem import Problem
from gemmery.problem.quantized import scale_place
from gemmery.problem.shapes import output_reductions
from gemmery.problem.signature import CodedSignature, Signature, places_of
from gemmery.problem.view import View

Array = NDArray[Any]
INEXACT_TOLERANCE = 0.02
"""Of the largest result, where the order of a sum shows."""
_PERIOD = 1_000_003
"""Values repeat after so many. It is prime, so that rows do not."""
_SHIFT, _SHIFTS = 1009, 64
"""Each array starts at its own place among the values. With equal ones, a transposed result could pass."""
_BANDS = 7


def patterns(job: Job, exact: bool) -> Iterator[Array]:
    """For each input, a vector whose bytes are repeated over all that the input spans."""
    signature = job.signature
    places, scales = places_of(signature), _scale_places(signature)
    for buffer, view in enumerate(job.views()[: -job.outputs]):
        place, member = divmod(buffer, len(job.members))
        coded = signature.operands[places.operands.index(place)].coded if place in places.operands else None
        if coded:
            yield _weight(view, coded, member)
        elif place in scales:
            yield _scales(view.dtype)
        elif place in (*places.indices, *places.orders, places.ends):
            yield _laid_out(view, _integers(signature, job.members[member], place))
        else:
            yield _values(view.dtype.part or view.dtype, exact)[buffer % _SHIFTS * _SHIFT :][:_PERIOD]


def fill(job: Job, addresses: Sequence[int], exact: bool) -> None:
    """Overwrites inputs that are on the host."""
    for pattern, view, address in zip(patterns(job, exact), job.views(), addresses, strict=False):
        low, high = view.extent()
        span = View.packed(view.buffer, view.dtype, ((high - low) // view.dtype.size,)).as_numpy(address + low)
        raw, repeated = span.view(np.uint8), pattern.view(np.uint8)
        for start in range(0, len(raw), max(1, len(repeated))):
            raw[start : start + len(repeated)] = repeated[: len(raw) - start]


def agree(job: Job, results: Sequence[NDArray[np.uint8]], expected: Sequence[NDArray[np.uint8]]) -> bool:
    """Each has all the bytes that an output spans, after a run on an exact filling."""
    is_mapped, reductions = any(each.function for each in job.signature.operands), output_reductions(job.signature)
    for index, (view, found, wanted) in enumerate(zip(job.views()[-job.outputs :], results, expected, strict=True)):
        reduction, dtype = reductions[index // len(job.members)], view.dtype.part or view.dtype
        # A function of the operands makes the sums inexact, and their rounding then decides between near ties.
        if np.array_equal(found, wanted) or (is_mapped and reduction and reduction.gives_index):
            continue
        is_inexact = is_mapped or (reduction is not None and reduction.kind in ("sum", "logsumexp"))
        ours, theirs = (raw.view(dtype.numpy).astype(np.float64) for raw in (found, wanted))
        largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
        tolerance = max(INEXACT_TOLERANCE, dtype.epsilon) * largest if is_inexact else 0
        if not np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True


@lru_cache(maxsize=8)
def _values(dtype: DType, exact: bool) -> Array:
    random, count = np.random.default_rng(0), _PERIOD + _SHIFTS * _SHIFT
    values = random.integers(-1, 2, count) if exact else random.standard_normal(count)
    return (values if exact or dtype in FLOATS else 32 * values).astype(np.float32).astype(dtype.numpy)


@lru_cache(maxsize=8)
def _scales(dtype: DType) -> Array:
    """Powers of two keep sums exact. All arrays start alike, as the scales of a matrix and its transpose must."""
    return np.random.default_rng(0).choice([0.5, 1.0, 2.0], _SHIFT).astype(dtype.numpy)


def _scale_places(signature: Signature) -> set[int | None]:
    """Of the operands' scales, and of the fixed ones that results are quantised with."""
    outputs = enumerate(quantized_of(signature.epilogue) if signature.epilogue else ())
    fixed = {scale_place(signature, output) for output, own in outputs if own and not own.block}
    return fixed.union(places_of(signature).scales)


def _integers(signature: Signature, member: Member, place: int) -> Array:
    """An index, an order, or the ends of uneven groups."""
    places, problem, count = places_of(signature), member.problem, member.views[place].shape[-1]
    random = np.random.default_rng(0)
    assert isinstance(problem, Problem)
    if place in places.orders:
        return random.permutation(count)
    if place == places.ends:
        loads = np.cumsum(random.uniform(0.2, 1.2, count))
        total = problem.m if problem.product.cuts_rows else problem.k
        return np.asarray(np.rint(loads / loads.max(initial=0) * total))
    operand = places.indices.index(place)
    bound = member.views[places.operands[operand]].shape[signature.operands[operand].gathered]
    return random.integers(0, max(1, bound), count)


def _weight(view: View, coded: CodedSignature, member: int) -> Array:
    """A few bands with scales of 1."""
    from gemmery.lowbit.packing import pack

    (format, group, scale, has_zeros), random = coded.coding, np.random.default_rng(view.buffer)
    rows, columns = _BANDS * BAND_ROWS, coded.shapes[member][1]
    groups = rows, ceil_div(columns, group)
    scales = np.full(groups, 127, np.uint8) if format == MXFP4 else np.ones(groups, scale.numpy)
    zeros = random.integers(0, 16, groups, np.uint8) if has_zeros else None
    bands = pack(random.integers(0, 16, (rows, columns), np.uint8), scales, zeros, format, group).data
    pitch = view.strides[-2] or view.shape[-1]
    if not pitch or any(stride % pitch for stride in view.strides[:-2]):  # Repeats would not start where bands do.
        return _laid_out(view, np.resize(bands, view.shape))
    return np.pad(bands, ((0, 0), (0, pitch - bands.shape[1]))).ravel()


def _laid_out(view: View, values: Array) -> Array:
    """All that the view spans, with `values` in their places."""
    low, high = view.extent()
    span = np.zeros((high - low) // view.dtype.size, view.dtype.numpy)
    view.as_numpy(span.ctypes.data - low)[...] = values
    return span
