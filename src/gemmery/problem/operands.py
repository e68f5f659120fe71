"""Operands that are more than an array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemmery.problem.coding import Coding

Block = tuple[int | None, int | None]
"""The rows and the columns that share a scale. None is the whole axis."""


def _transposed(array: Any) -> Any:
    return array.swapaxes(-1, -2) if getattr(array, "ndim", 0) >= 2 else array


@dataclass(frozen=True, eq=False)
class Scaled:
    """values × scale. The scale is a scalar, or has the values' rank.

    Along M or N it has one entry, one for each element, or one for each 128. Along K it has one
    entry, or one for each 128. The last block may be partial.
    """

    values: Any
    scale: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def mT(self) -> Scaled:  # noqa: N802
        """With the last two axes of both exchanged."""
        return Scaled(_transposed(self.values), _transposed(self.scale))

    T = mT


@dataclass(frozen=True, eq=False, repr=False)
class LowBit:
    """A 4-bit weight of shape (..., N, K), from gm.quantize or gm.formats. A layer's product is `matmul(x, w.T)`."""

    data: Any
    """int8, with the codes and the groups' scales. Its layout may change between versions, so it is never saved."""
    coding: Coding
    rows: int
    columns: int
    scale: Any = None
    """A further f32 factor, of shape (), (..., 1, 1) or (..., N, 1), such as NVFP4's global scale."""
    order: Any = None
    """A permutation of shape (K,) or (..., K): stored column k is the true column order[k]."""
    transposed: bool = False
    """Whether it stands for (..., K, N). The other fields are the same either way."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-2], *((self.columns, self.rows) if self.transposed else (self.rows, self.columns))

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def nbytes(self) -> int:
        return sum(int(each.nbytes) for each in (self.data, self.scale, self.order) if each is not None)

    @property
    def mT(self) -> LowBit:  # noqa: N802
        return LowBit(self.data, self.coding, self.rows, self.columns, self.scale, self.order, not self.transposed)

    T = mT

    def __repr__(self) -> str:
        flags = ", act-order" * (self.order is not None) + ", transposed" * self.transposed
        return f"<LowBit {self.coding.format} of shape {self.shape}, in groups of {self.coding.group}{flags}>"


@dataclass(frozen=True, eq=False)
class Gathered:
    """values[index], for a matrix and a vector of integers, which is never copied.

    An index out of range, a negative one too, gives a row of zeros and reads nothing.
    """

    values: Any
    index: Any
    axis: int = field(default=-2, kw_only=True)
    """-1 in a transposed one, whose index picks columns."""

    @property
    def shape(self) -> tuple[int, ...]:
        return gathered_shape(self.values.shape, self.index.shape, self.axis)

    @property
    def mT(self) -> Gathered:  # noqa: N802
        return Gathered(_transposed(self.values), self.index, axis=-3 - self.axis)

    T = mT


def gathered_shape(values: Sequence[Any], index: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """Its sizes may be symbolic."""
    return (*index, *values[1:]) if axis == -2 else (*values[:-1], *index)


@dataclass(frozen=True, eq=False)
class Mapped:
    """An element-wise function of an array, rounded to the array's type."""

    values: Any
    function: Callable[[Any], Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def mT(self) -> Mapped:  # noqa: N802
        return Mapped(_transposed(self.values), self.function)

    T = mT
