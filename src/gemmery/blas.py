"""The BLAS convention: a descriptor, and flat buffers with leading dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from gemmery import ops
from gemmery.api.products import matmul
from gemmery.errors import DTypeError, ShapeError
from gemmery.interop import library_of
from gemmery.problem.arithmetic import whole_number
from gemmery.problem.dtypes import COMPLEX, FLOATS, dtype_of
from gemmery.problem.operands import Mapped
from gemmery.problem.overlap import overlaps_itself
from gemmery.problem.view import View


@dataclass(frozen=True, kw_only=True)
class Descriptor:
    """C <- alpha·op(A)·op(B) + beta·C, where op(A) is m×k and op(B) is k×n. Distances count elements."""

    column_major: bool = False
    trans_a: bool | Literal["C"] = False
    trans_b: bool | Literal["C"] = False
    """True transposes, and "C" conjugates too."""
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    batch_count: int = 1
    stride_a: int = 0
    stride_b: int = 0
    stride_c: int = 0
    alpha: complex = 1.0
    beta: complex = 0.0
    dtype: Any = "float32"


def gemm(
    descriptor: Descriptor, a: Any, b: Any, c: Any, a_offset: int = 0, b_offset: int = 0, c_offset: int = 0
) -> None:
    """Updates `c` in place, and never writes the gaps between its rows or matrices."""
    if not isinstance(descriptor, Descriptor):
        raise DTypeError(f"expected a gm.blas.Descriptor, not {type(descriptor).__name__}")
    m, n, k = (whole_number(name, getattr(descriptor, name), 0, ShapeError) for name in "mnk")
    a = _matrices(descriptor, "a", a, a_offset, m, k, descriptor.trans_a)
    b = _matrices(descriptor, "b", b, b_offset, k, n, descriptor.trans_b)
    c = _matrices(descriptor, "c", c, c_offset, m, n, False)
    matmul(a, b, c=c, out=c, alpha=descriptor.alpha if k else 0.0, beta=descriptor.beta)


def _matrices(
    descriptor: Descriptor, name: str, buffer: Any, offset: int, rows: int, columns: int, transposed: object
) -> Any:
    """A (batch, rows, columns) view of a flat buffer."""
    dtype, library = (
        dtype_of(descriptor.dtype, "the descriptor's dtype", (*FLOATS, *COMPLEX)),
        library_of([buffer], "gm.blas"),
    )
    (layout,), _ = library.inspect([buffer], 0 if name == "c" else 1)
    given, shape = layout.dtype, layout.shape
    if isinstance(buffer, list | tuple) or dtype_of(given, name).plain is not dtype:
        raise DTypeError(
            f"{name} must be an array of {dtype}, as the descriptor says, not {type(buffer).__name__} of {given}"
        )
    if len(shape) != 1:
        raise ShapeError(f"{name} must be a flat array, but has shape {tuple(shape)}: pass {name}.reshape(-1)")
    count = whole_number("batch_count", descriptor.batch_count, 0, ShapeError)
    offset = whole_number(f"{name}_offset", offset, 0, ShapeError)
    stride = whole_number(f"stride_{name}", getattr(descriptor, f"stride_{name}"), 0, ShapeError)
    by_column = bool(descriptor.column_major) != bool(transposed)
    along, lines = (rows, columns) if by_column else (columns, rows)
    leading = whole_number(f"ld{name}", getattr(descriptor, f"ld{name}"), max(1, along), ShapeError)
    end = offset + (count - 1) * stride + (lines - 1) * leading + along if count * rows * columns else 0
    if end > shape[0]:
        raise ShapeError(f"{name} has {shape[0]} elements, but the descriptor and {name}_offset reach {end}")
    strides = (stride, 1, leading) if by_column else (stride, leading, 1)
    matrices = library.strided(buffer[offset if end else 0 :], (count, rows, columns), strides)
    if name == "c" and overlaps_itself(View.of(0, dtype, (count, rows, columns), strides)):
        raise ShapeError(
            f"the matrices of c overlap each other: stride_c is {stride}, for {count} matrices with ldc {leading}"
        )
    return Mapped(matrices, ops.conj) if dtype.part and transposed in ("C", "c") else matrices
