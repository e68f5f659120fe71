"""Cuts a problem into panels, each of whose rewritten operands fit the workspace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.problem import Operand, Problem

GRAIN, FINE_GRAIN = 256, 16
"""Along M and N, panels start on multiples of the first, to fill their tiles, or else of the second, for alignment."""
M, N = -2, -1


def sliced(operand: Operand, axis: int, start: int, length: int) -> Operand:
    gather = operand.gather
    if not (gather and axis == (-1 if gather.along_k else -2)):
        return operand._replace(view=operand.view.sliced(axis, start, length))
    indices = gather.indices.sliced(0, start, length)
    return operand._replace(view=operand.view.resized(axis, length), gather=gather._replace(indices=indices))


def _panel(problem: Problem, starts: dict[int, int], lengths: dict[int, int]) -> Problem:
    for axis, start in starts.items():
        length = min(lengths[axis], (*problem.batch, problem.m, problem.n)[axis] - start)
        own = axis if axis >= 0 else -2
        a = problem.a if axis == N else sliced(problem.a, own, start, length)
        bs = [b if axis == M else sliced(b, own, start, length) for b in problem.bs]
        outs, args = ([view.sliced(axis, start, length) for view in views] for views in (problem.outs, problem.args))
        problem = problem.with_arrays(a, bs, outs, args)
    return problem


def _extents(problem: Problem) -> dict[int, int]:
    """Of the axes along which its elements are independent."""
    product = problem.product
    if product.quantized:
        return {}
    batch = {} if product.cuts_rows or product.cuts_k else dict(enumerate(problem.batch))
    if product.reductions or product.is_symmetric:
        return batch
    return batch | ({} if product.cuts_rows else {M: problem.m}) | {N: problem.n}


def panels(problem: Problem, bytes_of: Callable[[Problem], int], room: int) -> Iterator[Problem]:
    """The first is the largest. It takes more than `room` only if no smaller one can be cut."""
    extents = _extents(problem)
    lengths, origin = dict(extents), dict.fromkeys(extents, 0)

    def size(own: dict[int, int]) -> int:
        return bytes_of(_panel(problem, origin, own))

    def shorter(axis: int) -> dict[int, int]:
        grain = 1 if axis >= 0 else GRAIN if lengths[axis] > GRAIN else FINE_GRAIN
        count = ceil_div(extents[axis], max(1, min(lengths[axis] - grain, lengths[axis] * 7 // 8)))
        return lengths | {axis: min(lengths[axis], round_up(ceil_div(extents[axis], count), grain))}

    while (needed := size(lengths)) > room:
        if not (axes := [axis for axis in extents if size(shorter(axis)) < needed]):
            break
        # Whole matrices come first, since none of their operands is rewritten twice.
        lengths = min(map(shorter, [axis for axis in axes if axis >= 0] or axes), key=size)
    ranges = [range(0, extent, lengths[axis]) for axis, extent in extents.items()]
    for starts in itertools.product(*ranges):
        yield _panel(problem, dict(zip(extents, starts, strict=True)), lengths)
