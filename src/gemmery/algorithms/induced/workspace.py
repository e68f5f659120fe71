"""Places in the workspace that hold one panel's rewritten operand after another."""

from __future__ import annotations

from gemmery.kernels.operands.pack import packed_like
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import Operand
from gemmery.problem.view import View


def planes_like(source: View, count: int, element: DType, rows: int, k: int) -> View:
    """So many packed matrices for each of the source's, along a new first axis."""
    return packed_like(source.laid_out((count, *source.shape), (1, *source.strides)), element, rows, k, -1)


def plane_bytes(planes: View) -> int:
    return planes.strides[0] * planes.dtype.size


def bytes_of(view: View) -> int:
    """With the padding of its last line, which runs may reach."""
    return max(extent * stride for extent, stride in zip(view.shape, view.strides, strict=True)) * view.dtype.size


class Slot:
    def __init__(self, offset: int) -> None:
        self._offset = offset
        self._holds: Operand | None = None

    def place(self, view: View) -> View:
        return view._replace(offset=self._offset)

    def takes(self, operand: Operand) -> bool:
        """False if the last panel left the same operand here."""
        is_new, self._holds = operand != self._holds, operand
        return is_new
