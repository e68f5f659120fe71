"""Finds the memory that a call's outputs share with its inputs, with each other or with themselves."""

from collections.abc import Sequence

import numpy as np

from gemmery.errors import ShapeError
from gemmery.problem.view import View

_ANY_ADDRESS = 1 << 60


def overlaps_itself(view: View) -> bool:
    if 0 in view.shape:
        return False
    reach = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(view.strides, view.shape, strict=True) if n > 1):
        if stride <= reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    # Axes interleave. Two equal addresses first differ along some axis, and by symmetry one is at its index 0.
    array = view.as_numpy(_ANY_ADDRESS)
    while array.ndim:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


class Overlaps:
    """Checks one layout of buffers at whatever addresses a call brings."""

    def __init__(self, views: Sequence[View], first_output: int, twins: Sequence[tuple[int, int]]) -> None:
        """`twins` pairs an input with an output that reads it element for element, and so may replace it."""
        self._views, self._first_output, self._twins = views, first_output, twins
        self._extents = [(index, *view.extent()) for index, view in enumerate(views) if 0 not in view.shape]
        self._last: tuple[list[int], bool] = ([], False)

    def clobber_inputs(self, addresses: list[int]) -> bool:
        """Whether writing the outputs might change an input that is still needed. Raises if outputs overlap."""
        last, answer = self._last
        if addresses != last:
            answer = self._sweep(addresses)
            self._last = addresses.copy(), answer
        return answer

    def _sweep(self, addresses: list[int]) -> bool:
        in_place = {source for source, target in self._twins if addresses[source] == addresses[target]}
        spans = sorted(
            (addresses[i] + low, addresses[i] + high, i) for i, low, high in self._extents if i not in in_place
        )
        clobbers, inputs_end = False, 0
        outputs: list[tuple[int, int]] = []
        for begin, end, index in spans:
            outputs = [output for output in outputs if output[0] > begin]
            if index < self._first_output:
                clobbers = clobbers or bool(outputs)
                inputs_end = max(inputs_end, end)
                continue
            clobbers = clobbers or inputs_end > begin
            for _, other in outputs:
                one, another = (self._views[i].as_numpy(addresses[i]) for i in (index, other))
                if np.shares_memory(one, another):
                    raise ShapeError("two of the outputs overlap in memory: give each its own")
            outputs.append((end, index))
        return clobbers
