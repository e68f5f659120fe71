"""How a 4-bit weight of N by K lies in memory. This layout is never saved, so it may change with the kernels.

The weight is one int8 array, with a row for each band of 16 of its rows. A band holds its codes, in blocks of 16 by 64,
and then a record for each group along K. Rows past N, and columns past K, hold codes that decode to zero.

A block is what one warp multiplies: 32 lanes of four 32-bit words. A word holds four pairs of codes. Each pair has one
code in the word's low half, and the next along K in its high half. For pair p of word w of lane 4g + t:

    row = 2g + p % 2        column = 16w + 8(p // 2) + 2t

A record holds the 16 rows' scales, in order. With zero points, 8 bytes follow, each with an even row's in its low bits.
"""

from __future__ import annotations

from typing import NamedTuple

from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import I64, DType
from gemmery.problem.view import View

BAND_ROWS, BLOCK_K = 16, 64
BLOCK_BYTES = BAND_ROWS * BLOCK_K // 2
BAND_ALIGNMENT = 32
INT4, MXFP4, NVFP4 = "int4", "mxfp4", "nvfp4"
LOW_BIT_FORMATS = INT4, MXFP4, NVFP4
MIDDLE = 8
"""The zero point of an int4 weight that has none."""

INT4_BITS = (0, 4, 8, 12)
"""Where each pair's codes start, within a half."""
FP4_MAGNITUDE_BITS, FP4_SIGN_BITS = (6, 3, 0, 9), (15, 12, 14, 13)
"""An e2m1 code is split, so that fewer shifts make it a bf16."""


class Coding(NamedTuple):
    """A code's value is (code - zero point) × scale in int4, and e2m1 × scale in the others."""

    format: str
    group: int
    """How many columns share a scale: 16 in nvfp4, 32 in mxfp4, and in int4 a multiple of 32, which may exceed K."""
    scale: DType
    """f16, bf16 or f32 in int4, and e4m3 in nvfp4. In mxfp4 it is int8, with the bits of an e8m0."""
    zeros: bool = False

    @property
    def record_bytes(self) -> int:
        return BAND_ROWS * self.scale.size + self.zeros * BAND_ROWS // 2

    def codes_bytes(self, columns: int) -> int:
        """Of one band. Its records start here."""
        return ceil_div(columns, BLOCK_K) * BLOCK_BYTES

    def band_bytes(self, columns: int) -> int:
        return round_up(self.codes_bytes(columns) + ceil_div(columns, self.group) * self.record_bytes, BAND_ALIGNMENT)


class Coded(NamedTuple):
    """What an operand's view does not say of a 4-bit weight.

    That view has the operand's own shape, the type int8, and the batch strides of the array. Its last two strides are
    (1, 1), and mean nothing. The array and all its strides are multiples of 16 bytes.
    """

    coding: Coding
    pitch: int
    """The bytes from one band to the next."""
    transposed: bool = False
    """Whether the product sums over the weight's rows, as the gradient of a layer's input does."""
    order: View | None = None
    """int32 or int64, (*batch, 1, the weight's columns): the true place of each stored column. It is a permutation."""
    shares_order: bool = False
    """Whether all the Bs have one array as their order."""

    def codes(self, view: View) -> View:
        """The codes of an operand with this view, as a matrix of int64: a band has one for each padded column."""
        *batch, rows, columns = view.transposed.shape if self.transposed else view.shape
        shape = *batch, ceil_div(rows, BAND_ROWS), round_up(columns, BLOCK_K)
        strides = tuple([stride // I64.size for stride in (*view.strides[:-2], self.pitch, I64.size)])
        return View(view.buffer, I64, shape, strides, view.misalignment, view.offset)
