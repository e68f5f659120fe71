"""A strided view of one of a call's buffers. It holds a layout, never an address."""

from __future__ import annotations

import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery.errors import ShapeError
from gemmery.problem.dtypes import DType

SECTOR = 32
"""Bytes: the minimum that the L2 cache moves."""
WIDEST_ACCESS = 16
"""Bytes. No instruction or tensor map needs more alignment than this."""

WORKSPACE = -1
"""The buffer number of the scratch memory, which is a call's last buffer."""

_new = tuple.__new__  # Quicker than a NamedTuple's own constructor.
_MEMORY: Any = (ctypes.c_char * (sys.maxsize - 1)).from_address(1)
"""Every address but 0, as one buffer. NumPy makes a view of a buffer several times as fast as from an address."""


class View(NamedTuple):
    buffer: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. 0 along axes that are broadcast, or have one element."""
    misalignment: int = 0
    """The buffer's address modulo WIDEST_ACCESS."""
    offset: int = 0
    """In bytes."""

    @staticmethod
    def of(buffer: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], misalignment: int = 0) -> View:
        """The view of an array, less the strides that mean nothing."""
        if 0 in shape:
            return View(buffer, dtype, tuple(shape), (0,) * len(shape))
        if 1 in shape:
            strides = tuple([0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True)])
        return _new(View, (buffer, dtype, tuple(shape), strides, misalignment, 0))

    def laid_out(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        return _new(View, (self.buffer, self.dtype, shape, strides, self.misalignment, self.offset))

    def resized(self, axis: int, extent: int) -> View:
        """With the same strides. `axis` is -1 or -2."""
        buffer, dtype, shape, *rest = self
        return _new(
            View, (buffer, dtype, (*shape[:-2], *((extent, shape[-1]) if axis == -2 else (shape[-2], extent))), *rest)
        )

    @staticmethod
    def packed(buffer: int, dtype: DType, shape: tuple[int, ...]) -> View:
        return View.of(buffer, dtype, shape, packed_strides(shape))

    @property
    def transposed(self) -> View:
        (*batch, rows, columns), (*of_batch, down, across) = self.shape, self.strides
        return self.laid_out((*batch, columns, rows), (*of_batch, across, down))

    def with_axes(self, *axes: int | None) -> View:
        """These axes in this order. None adds an axis of one element."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        return self.laid_out(shape, tuple([0 if axis is None else self.strides[axis] for axis in axes]))

    def broadcast(self, shape: tuple[int, ...], role: str) -> View:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        if added < 0 or any(own not in (1, wanted) for own, wanted in zip(self.shape, shape[added:], strict=True)):
            raise ShapeError(f"{role} has shape {self.shape}, which does not broadcast to {shape}")
        return self.laid_out(shape, (0,) * added + self.strides)

    def squeezed_if_single(self, rank: int) -> View:
        """A scalar, if it has one element and fewer than `rank` axes. Checkpoints often hold a scale as (1,)."""
        return self.with_axes() if len(self.shape) < rank and math.prod(self.shape) == 1 else self

    def at(self, axis: int, index: int) -> View:
        """One index of an axis, without that axis."""
        rest = self.with_axes(*(other for other in range(len(self.shape)) if other != axis))
        return rest._replace(offset=self.offset + index * self.strides[axis] * self.dtype.size)

    @property
    def own_batch(self) -> list[int]:
        """The extents of its batch axes, with 1 where it is broadcast."""
        return [extent if stride else 1 for extent, stride in zip(self.shape[:-2], self.strides, strict=False)]

    def sliced(self, axis: int, start: int, length: int) -> View:
        shape = list(self.shape)
        shape[axis] = length
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.strides[axis] * self.dtype.size)

    def is_contiguous(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1 or 0 in self.shape

    @property
    def inner_axis(self) -> int:
        """Which of the last two axes, -1 or -2, runs along memory."""
        row, column = abs(self.strides[-2]), abs(self.strides[-1])
        if 1 in (row, column):
            return -1 if column == 1 else -2
        return -1 if column <= row else -2

    def vector(self, axis: int) -> int:
        """How many adjacent elements along `axis` one aligned access can move."""
        if not self.is_contiguous(axis):
            return 1
        others, size = list(self.strides), self.dtype.size
        del others[axis]
        return math.gcd(WIDEST_ACCESS, self.misalignment + self.offset, math.gcd(*others) * size) // size

    def extent(self) -> tuple[int, int]:
        """The first byte that the view reaches and the one past its last, from the buffer's address."""
        if 0 in self.shape:
            return 0, 0
        reach = [
            (extent - 1) * stride * self.dtype.size for extent, stride in zip(self.shape, self.strides, strict=True)
        ]
        below, above = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach)
        return self.offset + below, self.offset + above + self.dtype.size

    def as_numpy(self, address: int) -> NDArray[Any]:
        """A NumPy array on the buffer at `address`. Making it reads no memory."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        strides = [stride * self.dtype.size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, _MEMORY, address + self.offset - 1, strides)


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
